/* The part of libfabric's binary interface that this transport uses, so that no build lacks the
 * network for want of headers. Names are libfabric's, and its manual says what they mean. Members
 * that are not used are skipped, and a struct that only libfabric allocates ends after the last one
 * that is. tests/fabric/abi.c compares all of this with the real headers. */
#ifndef TY_NET_TRANSPORT_OFI_ABI_H
#define TY_NET_TRANSPORT_OFI_ABI_H

#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#define FI_VERSION(major, minor) ((uint32_t)(major) << 16 | (minor))
#define FI_MAJOR(version) ((version) >> 16)
#define FI_MINOR(version) ((version) % 65536)

/* Errors are those of errno.h, negated, and this one. */
enum { FI_EAVAIL = 259 };

/* Capabilities, modes and the flags of operations. */
enum {
    FI_RMA = 1 << 2,
    FI_READ = 1 << 8,
    FI_WRITE = 1 << 9,
    FI_RECV = 1 << 10,
    FI_TRANSMIT = 1 << 11,
    FI_REMOTE_READ = 1 << 12,
    FI_REMOTE_WRITE = 1 << 13,
    FI_REMOTE_CQ_DATA = 1 << 17,
    FI_COMPLETION = 1 << 24,
    FI_INJECT_COMPLETE = 1 << 26,
};
#define FI_HMEM (1ULL << 47)
#define FI_CONTEXT2 (1ULL << 52)
#define FI_PROV_ATTR_ONLY (1ULL << 54)
#define FI_SOURCE (1ULL << 57)
#define FI_CONTEXT (1ULL << 59)
#define FI_ADDR_NOTAVAIL UINT64_MAX

enum {
    FI_MR_LOCAL = 1 << 2,
    FI_MR_VIRT_ADDR = 1 << 4,
    FI_MR_ALLOCATED = 1 << 5,
    FI_MR_PROV_KEY = 1 << 6,
    FI_MR_ENDPOINT = 1 << 9,
    FI_MR_HMEM = 1 << 10,
};
enum { FI_SOCKADDR_IN = 2, FI_SOCKADDR_IN6 = 3 };
enum { FI_WAIT_NONE = 0, FI_WAIT_SET = 2, FI_WAIT_FD = 3 };
enum { FI_GETWAIT = 5, FI_ENABLE = 6 };
enum { FI_OPT_ENDPOINT = 0, FI_OPT_MIN_MULTI_RECV = 0 };
enum { FI_EP_RDM = 3, FI_THREAD_DOMAIN = 3, FI_PROGRESS_MANUAL = 2, FI_LINK_DOWN = 1 };
enum { FI_AV_TABLE = 2, FI_CQ_FORMAT_DATA = 3, FI_HMEM_CUDA = 1 };

/* Unused members, which take that many words of 8 bytes. */
#define TY_PASTE(a, b) a##b
#define TY_UNUSED_AT(line) TY_PASTE(unused_, line)
#define TY_SKIP(words) uint64_t TY_UNUSED_AT(__LINE__)[words]

/* ---- Objects. Each starts with a `fid`, and has tables of methods that take the object first ----
 */

struct fid {
    TY_SKIP(2);
    const struct fi_ops {
        TY_SKIP(1);
        int (*close)(struct fid *);
        int (*bind)(struct fid *, struct fid *to, uint64_t flags);
        int (*control)(struct fid *, int command, void *argument);
    } * ops;
};

#define TY_OFI_CALL(object, table, method, ...) ((object)->table->method(object, __VA_ARGS__))
#define TY_OFI_CALL_FID(object, table, method, ...)                                                \
    ((object)->table->method(&(object)->fid, __VA_ARGS__))

struct fid_mr {
    struct fid fid;
    void *mem_desc;
    uint64_t key;
};

struct fi_mr_attr {
    const struct iovec *mr_iov;
    size_t iov_count;
    uint64_t access, offset, requested_key;
    TY_SKIP(3);
    int iface;
    union {
        uint64_t reserved;
        int cuda;
    } device;
    TY_SKIP(16); /* later releases read on */
};

struct fid_av {
    struct fid fid;
    const struct fi_ops_av {
        TY_SKIP(1);
        int (*insert)(struct fid_av *, const void *addresses, size_t count, uint64_t *numbers,
                      uint64_t flags, void *context);
    } * ops;
};

struct fi_av_attr {
    int type;
    TY_SKIP(5);
};

struct fid_wait {
    struct fid fid;
    const struct fi_ops_wait {
        TY_SKIP(1);
        int (*wait)(struct fid_wait *, int milliseconds);
    } * ops;
};

struct fi_wait_attr {
    int wait_obj;
    TY_SKIP(1);
};

struct fi_cq_data_entry {
    void *op_context;
    uint64_t flags;
    TY_SKIP(2);
    uint64_t data;
};

struct fi_cq_err_entry {
    void *op_context;
    uint64_t flags;
    TY_SKIP(5);
    int err;
    TY_SKIP(10); /* later releases write on */
};

struct fid_cq {
    struct fid fid;
    const struct fi_ops_cq {
        TY_SKIP(1);
        ssize_t (*read)(struct fid_cq *, void *entries, size_t most);
        TY_SKIP(1);
        ssize_t (*readerr)(struct fid_cq *, struct fi_cq_err_entry *, uint64_t flags);
    } * ops;
};

struct fi_cq_attr {
    size_t size;
    uint64_t flags;
    int format, wait_obj;
    TY_SKIP(1);
    struct fid_wait *wait_set;
};

struct fi_rma_iov {
    uint64_t addr;
    size_t len;
    uint64_t key;
};

struct fi_msg_rma {
    const struct iovec *msg_iov;
    void **desc;
    size_t iov_count;
    uint64_t addr;
    const struct fi_rma_iov *rma_iov;
    size_t rma_iov_count;
    void *context;
    uint64_t data;
};

struct fi_context2 {
    TY_SKIP(8);
};

struct fid_ep {
    struct fid fid;
    const struct fi_ops_ep {
        TY_SKIP(2);
        int (*getopt)(struct fid *, int level, int option, void *value, size_t *bytes);
        int (*setopt)(struct fid *, int level, int option, const void *value, size_t bytes);
    } * ops;
    const struct fi_ops_cm {
        TY_SKIP(2);
        int (*getname)(struct fid *, void *address, size_t *bytes);
    } * cm;
    TY_SKIP(1);
    const struct fi_ops_rma {
        TY_SKIP(1);
        ssize_t (*read)(struct fid_ep *, void *to, size_t bytes, void *descriptor, uint64_t peer,
                        uint64_t from, uint64_t key, void *context);
        TY_SKIP(4);
        ssize_t (*writemsg)(struct fid_ep *, const struct fi_msg_rma *, uint64_t flags);
        TY_SKIP(1);
        ssize_t (*writedata)(struct fid_ep *, const void *from, size_t bytes, void *descriptor,
                             uint64_t imm, uint64_t peer, uint64_t to, uint64_t key, void *context);
    } * rma;
};

struct fi_info;

struct fid_domain {
    struct fid fid;
    const struct fi_ops_domain {
        TY_SKIP(1);
        int (*av_open)(struct fid_domain *, struct fi_av_attr *, struct fid_av **, void *context);
        int (*cq_open)(struct fid_domain *, struct fi_cq_attr *, struct fid_cq **, void *context);
        int (*endpoint)(struct fid_domain *, struct fi_info *, struct fid_ep **, void *context);
    } * ops;
    const struct fi_ops_mr {
        TY_SKIP(3);
        int (*regattr)(struct fid *, const struct fi_mr_attr *, uint64_t flags, struct fid_mr **);
    } * mr;
};

struct fid_fabric {
    struct fid fid;
    const struct fi_ops_fabric {
        TY_SKIP(1);
        int (*domain)(struct fid_fabric *, struct fi_info *, struct fid_domain **, void *context);
        TY_SKIP(2);
        int (*wait_open)(struct fid_fabric *, struct fi_wait_attr *, struct fid_wait **);
        int (*trywait)(struct fid_fabric *, struct fid **queues, int count);
    } * ops;
};

/* ---- What a provider offers on one NIC, or what is asked of it ---- */

struct fi_info {
    struct fi_info *next;
    uint64_t caps, mode;
    uint32_t addr_format;
    TY_SKIP(2);
    void *src_addr;
    TY_SKIP(2);
    struct fi_tx_attr {
        TY_SKIP(6);
        size_t size, iov_limit, rma_iov_limit;
    } * tx_attr;
    TY_SKIP(1);
    struct fi_ep_attr {
        int type;
        TY_SKIP(1);
        size_t max_msg_size;
    } * ep_attr;
    struct fi_domain_attr {
        TY_SKIP(1);
        char *name;
        int threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode;
        size_t mr_key_size, cq_data_size;
    } * domain_attr;
    struct fi_fabric_attr {
        TY_SKIP(1);
        char *name, *prov_name;
    } * fabric_attr;
    struct fid_nic {
        TY_SKIP(5);
        struct fi_link_attr {
            TY_SKIP(3);
            int state;
        } * link_attr;
    } * nic;
};

#endif
