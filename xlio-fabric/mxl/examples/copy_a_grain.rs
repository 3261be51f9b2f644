//! Writes a grain in one domain, and reads it in another.

use std::time::Duration;

use xlio_mxl::fabrics::{Arrival, Config, Initiator, Target, interfaces};
use xlio_mxl::{Definition, Domain, WriterOptions, time};

const FLOW: &str = r#"{
    "id": "5fbec3b1-1b0f-417d-9059-8b94a47197ed", "label": "Captions",
    "format": "urn:x-nmos:format:data", "media_type": "video/smpte291",
    "grain_rate": { "numerator": 50 }, "tags": { "urn:x-nmos:tag:grouphint/v1.0": ["Studio:Data"] }
}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (definition, directories) = (
        Definition::parse(FLOW)?,
        [tempfile::tempdir()?, tempfile::tempdir()?],
    );
    let (here, there) = (
        Domain::open(&directories[0])?,
        Domain::open(&directories[1])?,
    );
    let config = Config::new(interfaces("shm", None)?.remove(0))?;

    let mut writer = here.writer(&definition, WriterOptions::default())?;
    let mut target = Target::new(
        there.writer(&definition, WriterOptions::default())?,
        &config,
    )?;
    let mut initiator = Initiator::new(here.reader(definition.id())?, &config)?;
    initiator.add_target(target.info())?;
    while !initiator.progress(Duration::from_millis(1))? {
        target.progress(Duration::ZERO)?;
    }

    let index = definition.rate().index_at(time::now());
    let mut grain = writer.open_grain(index)?;
    grain.write(0, b"hello")?;
    grain.commit(4096)?;
    initiator.send_grain(index, 0..u16::MAX)?;
    while !matches!(
        target.progress(Duration::ZERO)?,
        Some(Arrival::Grain { .. })
    ) {
        initiator.progress(Duration::from_millis(1))?;
    }

    let mut text = [0; 5];
    there
        .reader(definition.id())?
        .grain(index, u16::MAX, Duration::ZERO)?
        .read(0, &mut text)?;
    println!("Grain {index} says {:?}", str::from_utf8(&text)?);
    Ok(())
}
