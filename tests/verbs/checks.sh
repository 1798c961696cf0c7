#!/bin/sh
# What runs in the guest: checks.sh BUILD, then `choices`, `cases` or `closes`.
set -eu
build=$1
export FI_PROVIDER=verbs,ofi_rxm # the others only take time to start

suite() {
    "$build/tests/suite" --provider verbs --quick --timeout 120 "$@"
}

# prints PATTERN COMMAND...
prints() {
    pattern=$1
    shift
    output=$("$@" 2>&1) || true
    echo "$output" | tr '\n' ' ' | grep -Eq "$pattern" && echo "ok   $pattern" && return
    printf '%s\nFAIL: expected %s\n' "$output" "$pattern" && exit 1
}

choices() {
    providers=$build/tests/fabric/test_fabric_providers
    prints 'regions are protected' "$providers" verbs
    prints 'network +FAILED: .*registration cache is on' \
        env FI_MR_CACHE_MAX_COUNT=1024 "$build/tokenyard" doctor
    prints 'network +exact, over verbs;ofi_rxm on rxe0' "$build/tokenyard" doctor
    prints 'network +FAILED: .*enabling the endpoint' \
        env FI_UNIVERSE_SIZE=1024 "$build/tokenyard" doctor
    prints 'loses writes with FI_OFI_RXM_USE_SRX=1' env FI_OFI_RXM_USE_SRX=1 "$providers" verbs
    rm -r /dev/infiniband
    unset FI_PROVIDER
    prints 'which is TCP +-> .*RDMA NIC rxe0 .*/dev/infiniband' "$build/tokenyard" doctor
}

cases() {
    suite --islands 2 --route direct "basics_*" overlap_two_batches transfers_collectives \
        transfers_lookups
    suite --islands 3 --scatter --route relayed --processes basics_whole basics_halves \
        survival_of_a_replacement transfers_messages_round_a_ring
    (export TOKENYARD_INTERFACE=rxe0,rxe0 && suite --islands 2 basics_whole)
    suite islands_of_any_shape islands_network_rows islands_writes_in_any_order \
        islands_far_rank_leaves islands_relay_leaves links_hold_part_of_a_chunk \
        links_give_done_when_asked
}

closes() {
    for seed in 1 2 3 4 5; do
        suite --seed $seed --rounds 40 islands_close_and_recover_under_load
    done
}

"$2"
