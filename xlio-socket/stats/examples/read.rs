//! Prints the records of a process that runs on XLIO.

use std::error::Error;
use std::time::Duration;

use xlio_stats::{Reader, Request};

fn main() -> Result<(), Box<dyn Error>> {
    let pid = std::env::args().nth(1).ok_or("usage: read PID")?.parse()?;
    let mut reader = Reader::open(pid)?;
    reader.ask(&Request::default())?;
    let records = reader.answer(Duration::from_secs(2))?;
    for record in records.ok_or("it has accelerated nothing, or is stopped")? {
        println!("{record}");
    }
    Ok(())
}
