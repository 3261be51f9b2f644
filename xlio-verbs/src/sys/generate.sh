#!/bin/bash
# Regenerates bindings.rs from the headers of rdma-core 44. Needs bindgen 0.73.
set -euo pipefail
cd "$(dirname "$0")"
# Every function that the tables of mod.rs name, so that their signatures are checked too.
functions=$(grep -oP '^ +\K\w+(?= @ )' mod.rs | paste -sd '|')
types='verbs_context|ibv_(flow_spec_(eth|ipv4_ext|ipv6|tcp_udp|action_tag)|flow_flags|access_flags|send_flags|wc_flags)'
types+='|ibv_(qp_attr_mask|qp_init_attr_mask|wq_attr_mask|cq_attr_mask|device_cap_flags|rx_hash_(fields|function_flags))'
types+='|ibv_(create_cq_wc_flags|values_mask)|mlx5dv_(obj_type|context_comp_mask|(wq|cq)_init_attr_mask)'
bindgen headers.h --rust-target 1.85 --rust-edition 2024 --no-doc-comments --no-prepend-enum-name \
    --no-derive-debug --with-derive-default --use-core --merge-extern-blocks \
    --allowlist-function "$functions" --allowlist-type "$types" --allowlist-var 'IBV_LINK_LAYER_.*' \
    --blocklist-type 'pthread_(mutex|cond)_t|__pthread.*|__atomic_wide.*|sockaddr(_in6?|_storage)?|in6?_addr.*' \
    --raw-line 'use libc::{pthread_cond_t, pthread_mutex_t, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};' \
    --formatter none |
    rustfmt --edition 2024 --config max_width=240,use_small_heuristics=Max |
    # The sizes of the C library's locks, and so these numbers, are those of x86-64.
    sed 's/^#\[allow(clippy::unnecessary_operation.*/#[cfg(target_arch = "x86_64")]/' >bindings.rs
