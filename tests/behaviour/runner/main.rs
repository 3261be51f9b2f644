//! Runs each case in `cases/` on the kernel and on every path, and compares what it printed.

mod catalogue;
mod compare;
mod evidence;
mod library;
mod session;
mod setup;

macro_rules! topics {
    ($($topic:ident),*) => {
        $(#[test]
        fn $topic() {
            compare::topic(stringify!($topic));
        })*

        #[test]
        fn every_case_has_a_topic() {
            let topics = [$(stringify!($topic)),*];
            for case in catalogue::cases() {
                assert!(topics.contains(&case.topic.as_str()), "{case:?} never runs");
            }
        }
    };
}

topics!(
    calls,
    closing,
    corners,
    deaths,
    descriptors,
    entry_points,
    fallback,
    generated,
    idle,
    links,
    multicast,
    options,
    passing,
    pointers,
    privileges,
    processes,
    runtimes,
    signals,
    stops,
    stress,
    threads,
    udp,
    waiting,
    wire
);
