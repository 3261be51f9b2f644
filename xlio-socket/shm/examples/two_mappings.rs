//! Maps one sealed file twice, as two processes would, and passes bytes from one mapping to the other.

use xlio_shm::{Mapping, Protection, sealed_file};

fn main() -> std::io::Result<()> {
    let file = sealed_file(c"example", 4096)?;
    let writer = Mapping::file(&file, 4096, Protection::ReadWrite)?;
    let reader = Mapping::file(&file, 4096, Protection::Read)?;
    writer.write(0, b"hello");
    let mut copy = [0; 5];
    reader.read(0, &mut copy);
    println!("{}", copy.escape_ascii());
    Ok(())
}
