//! One stack against frames that etherparse builds and reads.

mod floods;
mod frames;
mod fuzz;
mod interpreter;
mod ip;
mod migration;
#[path = "../common/seeds.rs"]
mod seeds;
mod segment;
mod udp;

macro_rules! scripts {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            interpreter::run(include_str!(concat!("scripts/", stringify!($name), ".txt")));
        }
    )*};
}

scripts!(open listen close calls sending receiving defences recovery congestion timers path import);
