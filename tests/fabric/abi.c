/* Prints every number that the transport takes from libfabric's binary interface. It is compiled
 * with the real headers and with net/transport/ofi/abi.h, and the two must print the same. */
#include <errno.h>
#include <stddef.h>
#include <stdio.h>

#ifdef REAL_HEADERS
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
_Static_assert(FI_EAGAIN == EAGAIN && FI_EINVAL == EINVAL && FI_EMFILE == EMFILE &&
                   FI_ENOMEM == ENOMEM && FI_ENOPROTOOPT == ENOPROTOOPT && FI_ENOSYS == ENOSYS &&
                   FI_ETIMEDOUT == ETIMEDOUT,
               "errors");
_Static_assert(sizeof(struct fi_mr_attr) <= 26 * 8 && sizeof(struct fi_cq_err_entry) <= 18 * 8,
               "abi.h leaves this much room for later releases");
#else
#include "net/transport/ofi/abi.h"
#endif

#define NUMBER(text, value)                                                                        \
    {                                                                                              \
        text, (unsigned long long)(value)                                                          \
    }
#define VALUE(name) NUMBER(#name, name)
#define SIZE(type) NUMBER(#type, sizeof(struct type))
#define AT(type, member)                                                                           \
    NUMBER(#type "." #member, offsetof(struct type, member)),                                      \
        NUMBER("its size", sizeof(__typeof__(((struct type *)0)->member)))

/* clang-format off */
static const struct {
    const char *name;
    unsigned long long value;
} numbers[] = {
    VALUE(FI_VERSION(1, 17)), VALUE(FI_MAJOR(0x20006)), VALUE(FI_MINOR(0x20006)), VALUE(FI_EAVAIL),
    VALUE(FI_RMA), VALUE(FI_READ), VALUE(FI_WRITE), VALUE(FI_RECV), VALUE(FI_TRANSMIT),
    VALUE(FI_REMOTE_READ), VALUE(FI_REMOTE_WRITE), VALUE(FI_REMOTE_CQ_DATA), VALUE(FI_COMPLETION),
    VALUE(FI_INJECT_COMPLETE), VALUE(FI_HMEM), VALUE(FI_CONTEXT2), VALUE(FI_PROV_ATTR_ONLY),
    VALUE(FI_SOURCE), VALUE(FI_CONTEXT), VALUE(FI_ADDR_NOTAVAIL), VALUE(FI_MR_LOCAL),
    VALUE(FI_MR_VIRT_ADDR), VALUE(FI_MR_ALLOCATED), VALUE(FI_MR_PROV_KEY), VALUE(FI_MR_ENDPOINT),
    VALUE(FI_MR_HMEM), VALUE(FI_SOCKADDR_IN), VALUE(FI_SOCKADDR_IN6), VALUE(FI_WAIT_NONE),
    VALUE(FI_WAIT_SET), VALUE(FI_WAIT_FD), VALUE(FI_GETWAIT), VALUE(FI_ENABLE),
    VALUE(FI_OPT_ENDPOINT), VALUE(FI_OPT_MIN_MULTI_RECV), VALUE(FI_EP_RDM), VALUE(FI_THREAD_DOMAIN),
    VALUE(FI_PROGRESS_MANUAL), VALUE(FI_LINK_DOWN), VALUE(FI_AV_TABLE), VALUE(FI_CQ_FORMAT_DATA),
    VALUE(FI_HMEM_CUDA),

    SIZE(fid), AT(fid, ops), AT(fi_ops, close), AT(fi_ops, bind), AT(fi_ops, control),
    AT(fid_mr, mem_desc), AT(fid_mr, key),
    AT(fi_mr_attr, mr_iov), AT(fi_mr_attr, iov_count), AT(fi_mr_attr, access),
    AT(fi_mr_attr, requested_key), AT(fi_mr_attr, iface), AT(fi_mr_attr, device.cuda),
    AT(fid_av, ops), AT(fi_ops_av, insert), SIZE(fi_av_attr), AT(fi_av_attr, type),
    AT(fid_wait, ops), AT(fi_ops_wait, wait), SIZE(fi_wait_attr), AT(fi_wait_attr, wait_obj),
    SIZE(fi_cq_data_entry), AT(fi_cq_data_entry, op_context), AT(fi_cq_data_entry, flags),
    AT(fi_cq_data_entry, data),
    AT(fi_cq_err_entry, op_context), AT(fi_cq_err_entry, flags), AT(fi_cq_err_entry, err),
    AT(fid_cq, ops), AT(fi_ops_cq, read), AT(fi_ops_cq, readerr),
    SIZE(fi_cq_attr), AT(fi_cq_attr, size), AT(fi_cq_attr, format), AT(fi_cq_attr, wait_obj),
    AT(fi_cq_attr, wait_set),
    SIZE(fi_rma_iov), AT(fi_rma_iov, addr), AT(fi_rma_iov, len), AT(fi_rma_iov, key),
    SIZE(fi_msg_rma), AT(fi_msg_rma, msg_iov), AT(fi_msg_rma, desc), AT(fi_msg_rma, iov_count),
    AT(fi_msg_rma, addr), AT(fi_msg_rma, rma_iov), AT(fi_msg_rma, rma_iov_count),
    AT(fi_msg_rma, context), AT(fi_msg_rma, data), SIZE(fi_context2),
    AT(fid_ep, ops), AT(fid_ep, cm), AT(fid_ep, rma), AT(fi_ops_ep, getopt), AT(fi_ops_ep, setopt),
    AT(fi_ops_cm, getname), AT(fi_ops_rma, read), AT(fi_ops_rma, writemsg),
    AT(fi_ops_rma, writedata),
    AT(fid_domain, ops), AT(fid_domain, mr), AT(fi_ops_domain, av_open), AT(fi_ops_domain, cq_open),
    AT(fi_ops_domain, endpoint), AT(fi_ops_mr, regattr),
    AT(fid_fabric, ops), AT(fi_ops_fabric, domain), AT(fi_ops_fabric, wait_open),
    AT(fi_ops_fabric, trywait),

    AT(fi_info, next), AT(fi_info, caps), AT(fi_info, mode), AT(fi_info, addr_format),
    AT(fi_info, src_addr), AT(fi_info, tx_attr), AT(fi_info, ep_attr), AT(fi_info, domain_attr),
    AT(fi_info, fabric_attr), AT(fi_info, nic),
    AT(fi_tx_attr, size), AT(fi_tx_attr, iov_limit), AT(fi_tx_attr, rma_iov_limit),
    AT(fi_ep_attr, type), AT(fi_ep_attr, max_msg_size),
    AT(fi_domain_attr, name), AT(fi_domain_attr, threading), AT(fi_domain_attr, control_progress),
    AT(fi_domain_attr, data_progress), AT(fi_domain_attr, mr_mode), AT(fi_domain_attr, mr_key_size),
    AT(fi_domain_attr, cq_data_size), AT(fi_fabric_attr, name), AT(fi_fabric_attr, prov_name),
    AT(fid_nic, link_attr), AT(fi_link_attr, state),
};
/* clang-format on */

int main(void)
{
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        printf("%s %llu\n", numbers[i].name, numbers[i].value);
    return 0;
}
