//! One suite for every back end, on links that it makes itself.

mod any_ring;
mod kernel_peer;
mod lifecycle;
mod link;
mod mlx5;
mod mlx5_reference;
mod steering;
mod support;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use libtest_mimic::{Arguments, Completion, Trial};
use link::{IFINDEX, Link};
use support::{BPF, NET_ADMIN, SYS_ADMIN, without};
use xlio_ring::memory::{MemoryOptions, MemoryRing};
use xlio_ring::{AnyRing, Backend, OpenError, RingOptions};
use xlio_software_adapter::Adapters;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// `packet` with eBPF and tcx.
    Packet,
    /// `packet` with eBPF alone, as before Linux 6.6.
    Shared,
    /// `packet` with a classic filter.
    Classic,
    Xdp,
    /// `xdp` on four queues.
    XdpQueues,
    /// `mlx5` on the software adapter, with a striding receive queue.
    Mlx5,
    /// The same with a plain one.
    Mlx5Plain,
}

/// A link, and the kind of ring to open on it.
struct Rig {
    link: Link,
    kind: Kind,
}

impl Rig {
    fn new(kind: Kind) -> Self {
        Self {
            link: match kind {
                Kind::Mlx5 | Kind::Mlx5Plain => Link::with_adapters(),
                Kind::XdpQueues => Link::new(4),
                _ => Link::new(1),
            },
            kind,
        }
    }

    fn is_xdp(&self) -> bool {
        matches!(self.kind, Kind::Xdp | Kind::XdpQueues)
    }

    fn is_mlx5(&self) -> bool {
        self.link.adapters.is_some()
    }

    fn options(&self, ifindex: u32) -> RingOptions {
        let mut options = RingOptions::new(ifindex);
        options.backend = Some(if self.is_xdp() {
            Backend::Xdp
        } else if self.is_mlx5() {
            Backend::Mlx5
        } else {
            Backend::Packet
        });
        if self.kind == Kind::Mlx5Plain {
            options.mlx5.striding = None;
        }
        options
    }

    /// Runs `open` with the capabilities that lead to this kind of ring.
    fn privileged<T>(&self, open: impl FnOnce() -> T) -> T {
        match self.kind {
            Kind::Classic => without(&[BPF, SYS_ADMIN], open),
            Kind::Shared => without(&[NET_ADMIN, SYS_ADMIN], open),
            _ => open(),
        }
    }

    fn open(&self, options: &RingOptions) -> AnyRing {
        self.privileged(|| AnyRing::open(options)).unwrap()
    }

    fn near(&self) -> AnyRing {
        self.open(&self.options(IFINDEX[0]))
    }

    fn far(&self) -> AnyRing {
        self.link.far(|| self.open(&self.options(IFINDEX[1])))
    }

    /// Whether socket buffers can exceed the system's limit, which large bursts need on `packet`.
    fn has_buffers(&self) -> bool {
        let limit = std::fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap_or_default();
        let large = limit
            .trim()
            .parse()
            .is_ok_and(|limit: usize| limit >= 4 << 20);
        large || self.kind != Kind::Shared && refusal(Kind::Shared).is_none()
    }
}

/// Why this kind of ring is out of reach, as in a user namespace or before Linux 6.6.
fn refusal(kind: Kind) -> Option<String> {
    static XDP: LazyLock<Option<OpenError>> = LazyLock::new(|| {
        on_own_thread(|| AnyRing::open(&Rig::new(Kind::Xdp).options(IFINDEX[0])).err())
    });
    match (kind, XDP.as_ref()?) {
        (Kind::Classic | Kind::Mlx5 | Kind::Mlx5Plain, _)
        | (Kind::Shared, OpenError::Unsupported(_)) => None,
        (_, error @ (OpenError::MissingCapability(_) | OpenError::Unsupported(_))) => {
            Some(error.to_string())
        }
        (_, error) => panic!("{error}"),
    }
}

/// Namespaces and capabilities belong to a thread.
fn on_own_thread<T: Send + 'static>(action: impl FnOnce() -> T + Send + 'static) -> T {
    let result = std::thread::spawn(action).join();
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

macro_rules! named {
    ($($case:path),* $(,)?) => { [$((stringify!($case), $case as fn(_))),*] };
}

type Case<T> = (&'static str, fn(T));

fn pair_cases<R: xlio_ring::Ring>() -> [Case<(R, R)>; 6] {
    named![
        any_ring::frames_arrive_whole_and_in_order,
        any_ring::checksums_are_finished,
        any_ring::large_frames_are_segmented,
        any_ring::held_pieces_do_not_stall,
        any_ring::bad_frames_are_refused,
        any_ring::steering_is_counted,
    ]
}

/// `xdp` leaves tagged frames to the kernel.
fn tagged_frames_are_segmented(rig: Rig) {
    any_ring::tagged_frames_are_segmented((rig.far(), rig.near()));
}

/// Starts this program again over the software adapter's shim, unless that has been done.
fn adapters_dir() -> PathBuf {
    let dir = std::env::temp_dir().join(format!("xlio-adapters-{}", std::process::id()));
    if std::env::var_os("SYSFS_PATH").is_none_or(|path| path != dir) {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again
            .args(std::env::args_os().skip(1))
            .envs(Adapters::environment(&dir, None).unwrap());
        panic!("{}", again.exec());
    }
    dir
}

fn main() {
    let dir = adapters_dir();
    let mut arguments = Arguments::from_args();
    // A fork holds every thread's descriptors for a moment, which the other cases would notice.
    arguments.test_threads = Some(1);
    let no_namespaces = link::become_root()
        .and_then(|()| on_own_thread(|| link::unshare(libc::CLONE_NEWNET)))
        .err()
        .map(|error| format!("cannot make a network namespace: {error}"));
    let mut trials = Vec::new();

    let tagged = named![any_ring::tagged_frames_are_segmented];
    for (name, case) in pair_cases().into_iter().chain(tagged) {
        for (variant, coalesce) in [("memory", false), ("memory_coalescing", true)] {
            trials.push(Trial::test(format!("{variant}::{name}"), move || {
                let mut options = MemoryOptions::default();
                (options.max_tso, options.coalesce) = (0xffff, coalesce);
                if coalesce {
                    (options.piece_size, options.checksum_ok) = (3000, true);
                }
                case(MemoryRing::pair(&options));
                Ok(())
            }));
        }
    }

    let anywhere = named![
        kernel_peer::udp_both_ways,
        kernel_peer::tcp_with_offloads_both_ways,
        kernel_peer::sleep_ends_with_a_frame,
        kernel_peer::jumbo_frames_both_ways,
        steering::only_steered_flows_arrive,
        steering::other_hosts_and_vlans_are_left_alone,
        steering::ip_options_are_skipped,
        steering::icmp_errors_follow_their_flow,
        steering::fragments_go_where_promised,
        steering::multicast_and_broadcast_stay_with_the_kernel,
        steering::ten_thousand_flows,
        steering::a_packet_ring_works_beside_it,
        lifecycle::errors_name_their_cause,
        lifecycle::descriptors_are_listed_high_and_close_on_exec,
        lifecycle::a_child_cannot_disturb_it,
        lifecycle::a_lost_interface_is_a_failure,
        lifecycle::split_needs_no_privilege,
    ];
    // These count on the kernel's coalescing, counters, queueing disciplines or stacked devices.
    // The cases for `mlx5` alone show what it does instead.
    let through_the_kernel = named![
        kernel_peer::bursts_are_not_dropped,
        kernel_peer::overflow_is_counted_and_passes,
        kernel_peer::an_empty_pool_drops_and_recovers,
        kernel_peer::a_slow_link_pushes_back,
        kernel_peer::coalesced_datagrams_keep_their_bounds,
        steering::a_stacked_device_has_its_own_frames,
    ];
    let mlx5_receiving = named![
        mlx5::bursts_arrive_and_overflow_passes,
        mlx5::buffers_are_reused_lap_after_lap,
        mlx5::an_empty_pool_drops_and_recovers,
        mlx5::errors_are_recovered_from_until_they_repeat,
        mlx5::held_pieces_outlive_the_ring,
        mlx5::a_length_error_loses_only_its_frame,
        mlx5::multicast_from_this_host_is_left_to_the_kernel,
    ];
    let mlx5_only = named![
        tagged_frames_are_segmented,
        mlx5_reference::wqes_and_doorbells_are_libmlx5s,
        mlx5_reference::the_fast_paths_write_the_same,
        mlx5::every_form_of_wqe_wraps,
        mlx5::a_full_queue_pushes_back,
        mlx5::the_fast_paths_never_overrun_the_queue,
        mlx5::relaxed_ordering_is_for_the_rings_own_memory,
        mlx5::prepared_flows_are_copied_and_then_taken,
        mlx5::datagrams_are_copied_only_until_the_ring_is_proven,
        mlx5::a_flow_steered_soon_gets_its_rule_from_the_updates,
        mlx5::a_connection_beats_another_rings_listener,
        mlx5::tcp_does_without_its_icmp_rule,
        mlx5::lone_rules_share_their_flow_tables,
        mlx5::delegated_rules_copy_until_the_ring_is_proven,
        mlx5::memory_that_cannot_be_pinned_is_sent_through_bounce_buffers,
        mlx5::completion_queues_are_spread_over_the_vectors,
        mlx5::timestamps_follow_the_system_clock,
        mlx5::timestamps_need_no_clock_register,
        mlx5::moderation_and_pacing_reach_the_adapter,
        mlx5::a_basic_adapter_works_too,
        mlx5::a_namesake_in_another_namespace_is_not_the_adapter,
        mlx5::any_refusal_is_reported_and_leaves_nothing,
        mlx5::a_fatal_event_or_unregistered_memory_is_a_failure,
    ];
    let packet_only = named![
        kernel_peer::loopback_reaches_rings_and_sockets,
        tagged_frames_are_segmented
    ];
    let xdp_only = named![
        lifecycle::xdp_has_one_holder,
        lifecycle::xdp_repeats_a_missed_wake_up,
        lifecycle::only_an_xdp_link_is_taken_over,
        steering::a_change_of_native_steering_neither_loses_nor_repeats,
        steering::a_change_of_split_native_steering_neither_loses_nor_repeats,
    ];
    for kind in [
        Kind::Packet,
        Kind::Shared,
        Kind::Classic,
        Kind::Xdp,
        Kind::XdpQueues,
        Kind::Mlx5,
        Kind::Mlx5Plain,
    ] {
        let mut add = |name: &str, case: Box<dyn FnOnce(Rig) + Send>| {
            let no_namespaces = no_namespaces.clone();
            let name = format!("{kind:?}::{name}").to_lowercase();
            trials.push(Trial::ignorable_test(name, move || {
                match no_namespaces.or_else(|| refusal(kind)) {
                    Some(reason) if std::env::var("CI").is_ok_and(|ci| ci == "true") => {
                        Err(reason.into())
                    }
                    Some(reason) => Ok(Completion::ignored_with(reason)),
                    None => {
                        on_own_thread(move || case(Rig::new(kind)));
                        Ok(Completion::Completed)
                    }
                }
            }));
        };
        for (name, case) in pair_cases() {
            add(name, Box::new(move |rig| case((rig.far(), rig.near()))));
        }
        let mut special = match kind {
            Kind::Mlx5 => [&mlx5_receiving[..], &mlx5_only].concat(),
            Kind::Mlx5Plain => mlx5_receiving.to_vec(),
            Kind::Xdp | Kind::XdpQueues => [&through_the_kernel[..], &xdp_only].concat(),
            _ => [&through_the_kernel[..], &packet_only].concat(),
        };
        if matches!(kind, Kind::Packet | Kind::Xdp) {
            special.extend(named![
                steering::a_change_of_steering_neither_loses_nor_repeats
            ]);
        }
        for (name, case) in anywhere.into_iter().chain(special) {
            add(name, Box::new(case));
        }
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    let _ = std::fs::remove_dir_all(dir);
    conclusion.exit()
}
