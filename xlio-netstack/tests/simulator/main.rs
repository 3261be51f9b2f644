//! Two stacks on a bad network and a fake clock.
//!
//! Each seed picks the rings, options, faults and programs of one run. A run must end with the
//! exact bytes, or with a reported error if the link was cut or a program aborted, and with no
//! buffer held. `SEEDS=17` replays one run and prints its frames; `SEEDS=0..100000` runs more.

mod goodput;
mod link;
mod program;
#[path = "../common/seeds.rs"]
mod seeds;
mod world;

use world::World;

#[test]
fn every_run_delivers_its_bytes_or_reports_an_error() {
    let mut seen = [0; 10];
    let whole = seeds::each(3000, |seed| {
        let outcome = World::new(seed).run();
        for (total, count) in seen.iter_mut().zip(outcome) {
            *total += count;
        }
    });
    println!("{:?}", world::TALLIED.iter().zip(seen).collect::<Vec<_>>());
    for (name, count) in world::TALLIED.iter().zip(seen) {
        assert!(count > 0 || !whole, "no run had any {name}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(World::new(seed).run(), World::new(seed).run());
    }
}
