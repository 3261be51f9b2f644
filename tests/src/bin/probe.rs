//! The tests' ordinary socket program. See [`xlio_tests::probe`].

fn main() -> anyhow::Result<()> {
    xlio_tests::probe::run(&std::env::args().skip(1).collect::<Vec<_>>())
}
