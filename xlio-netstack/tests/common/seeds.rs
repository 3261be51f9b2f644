//! Runs a check for each seed, and names the one that fails.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Tries `0..count`, or what `SEEDS` says: `N` or `FROM..TO`. Returns whether it was the former.
pub fn each(count: u64, mut check: impl FnMut(u64)) -> bool {
    let chosen = std::env::var("SEEDS").ok().map(|text| {
        let number = |text: &str| text.parse::<u64>().expect("SEEDS is N or FROM..TO");
        match text.split_once("..") {
            Some((from, to)) => number(from)..number(to),
            None => number(&text)..number(&text) + 1,
        }
    });
    let fails = |&seed: &u64| catch_unwind(AssertUnwindSafe(|| check(seed))).is_err();
    let failed: Vec<_> = chosen
        .clone()
        .unwrap_or(0..count)
        .filter(fails)
        .take(10)
        .collect();
    assert!(failed.is_empty(), "replay with SEEDS= one of {failed:?}");
    chosen.is_none()
}
