//! Whatever a peer sends, each operation completes once and no memory outside a region changes.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| xlio_fabric::fuzz::frames(input));
