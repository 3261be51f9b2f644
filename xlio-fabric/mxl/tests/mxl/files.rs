//! Domains and flows.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use xlio_mxl::time::Rate;
use xlio_mxl::{Definition, Domain, Error, Ring, WriterOptions};

use crate::{AUDIO, VIDEO, changed, new_domain};

const NOW: Duration = Duration::ZERO;

pub fn path(domain: &Domain, flow: &Definition, file: &str) -> PathBuf {
    domain
        .path()
        .join(format!("{}.mxl-flow", flow.id()))
        .join(file)
}

fn assert_matches(file: &Path, dump: &str) -> Result<()> {
    let mut expected: Vec<u8> = Vec::new();
    for line in fs::read_to_string(format!(
        "{}/tests/mxl/samples/{dump}.hex",
        env!("CARGO_MANIFEST_DIR")
    ))?
    .lines()
    .filter(|line| *line != "*")
    {
        let mut numbers = line
            .split(' ')
            .map(|digits| usize::from_str_radix(digits, 16).unwrap());
        let offset = numbers.next().unwrap();
        while expected.len() < offset {
            expected.extend_from_within(expected.len() - 16..);
        }
        expected.extend(numbers.map(|byte| byte as u8));
    }
    let mut found = fs::read(file)?;
    if dump.contains(".data.") {
        expected[208..224].copy_from_slice(&found[208..224]);
        expected[2048..2056].copy_from_slice(&fs::metadata(file)?.ino().to_le_bytes());
    } else if dump.contains(".grain.") {
        assert_eq!(found.len(), 5_537_792);
        found.truncate(expected.len());
    }
    assert!(found == expected, "{dump} differs");
    Ok(())
}

#[test]
fn files_match_upstreams_dumps() -> Result<()> {
    let ((_directory, domain), video, audio) = (
        new_domain()?,
        Definition::parse(VIDEO)?,
        Definition::parse(AUDIO)?,
    );
    let mut writer = domain.writer(&video, WriterOptions::default())?;
    assert_eq!(
        fs::read_to_string(path(&domain, &video, "flow_def.json"))?,
        VIDEO
    );
    assert_matches(&path(&domain, &video, "data"), "video.data.fresh")?;
    assert_matches(&path(&domain, &video, "grains/data.3"), "video.grain.fresh")?;
    let mut grain = writer.open_grain(53_946_053_948)?;
    grain.write(0, &std::array::from_fn::<_, 16, _>(|byte| byte as u8))?;
    assert!(grain.write(usize::MAX, &[0]).is_err());
    grain.commit(1080)?;
    assert_matches(&path(&domain, &video, "data"), "video.data.committed")?;
    assert_matches(
        &path(&domain, &video, "grains/data.3"),
        "video.grain.committed",
    )?;

    let mut writer = domain.writer(&audio, WriterOptions::default())?;
    assert_matches(&path(&domain, &audio, "data"), "audio.data.fresh")?;
    let samples = [0.125f32, 0.25, 0.375, 0.5, -0.125, -0.25, -0.375, -0.5]
        .map(f32::to_le_bytes)
        .concat();
    writer.write_samples(86_399_999_986_690, &samples)?;
    assert_matches(&path(&domain, &audio, "data"), "audio.data.committed")?;
    assert_matches(
        &path(&domain, &audio, "channels"),
        "audio.channels.committed",
    )
}

#[test]
fn rings_and_times_are_upstreams() -> Result<()> {
    let (_directory, domain) = new_domain()?;
    for (changes, count, slices, slice_sizes) in [
        (
            json!({ "media_type": "video/v210a" }),
            5,
            1080,
            [5120, 2560],
        ),
        (
            json!({ "interlace_mode": "interlaced_bff" }),
            11,
            540,
            [5120, 0],
        ),
        (
            json!({ "frame_width": 1280, "frame_height": 720, "grain_rate": { "numerator": 100, "denominator": 2 } }),
            10,
            720,
            [3456, 0],
        ),
        (
            json!({ "format": "urn:x-nmos:format:data", "media_type": "video/smpte291" }),
            5,
            4096,
            [1, 0],
        ),
    ] {
        assert_eq!(
            domain
                .writer(&changed(VIDEO, changes)?, WriterOptions::default())?
                .layout()
                .ring,
            Ring::Grains {
                count,
                slices,
                slice_sizes
            }
        );
    }
    let (ntsc, pal) = (Rate::new(30000, 1001).unwrap(), Rate::new(50, 1).unwrap());
    assert_eq!(
        (
            ntsc.index_at(1_800_000_000_000_000_000),
            ntsc.time_of(53_946_053_946)
        ),
        (53_946_053_946, 1_799_999_999_998_200_000)
    );
    assert_eq!(
        [9_999_999, 10_000_000].map(|time| pal.index_at(time)),
        [0, 1]
    );
    Ok(())
}

pub fn small_video() -> Result<Definition> {
    Ok(changed(
        VIDEO,
        json!({ "frame_width": 96, "frame_height": 8, "media_type": "video/v210a" }),
    )?)
}

#[test]
fn readers_wake_and_see_partial_skipped_and_overwritten_grains() -> Result<()> {
    let ((_directory, domain), flow) = (new_domain()?, small_video()?);
    let mut writer = domain.writer(&flow, WriterOptions::default())?;
    let reader = domain.reader(flow.id())?;
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            reader
                .grain(100, 3, Duration::from_secs(60))
                .map(|grain| grain.valid_slices)
        });
        std::thread::sleep(Duration::from_millis(20));
        writer.open_grain(100)?.commit(4)?;
        assert_eq!(waiter.join().unwrap()?, 4);
        anyhow::Ok(())
    })?;
    assert!(matches!(
        reader.grain(100, u16::MAX, NOW),
        Err(Error::TooEarly)
    ));
    let (old, (_, read_before)) = (reader.grain(100, 0, NOW)?, reader.last_write_and_read());
    writer.open_grain(102)?;
    writer.open_grain(103)?.commit(8)?;
    assert!(reader.last_write_and_read().1 > read_before);
    assert!(reader.grain(102, u16::MAX, NOW)?.is_invalid && old.is_intact());
    writer.open_grain(105)?;
    assert!(matches!(old.read(0, &mut [0]), Err(Error::TooLate)));
    assert!(matches!(reader.grain(98, 0, NOW), Err(Error::TooLate)));
    drop(writer);
    assert!(matches!(reader.grain(104, 0, NOW), Err(Error::NoFlow(_))));
    Ok(())
}

#[test]
fn the_last_writer_or_the_collector_removes_a_flow() -> Result<()> {
    let ((_directory, domain), flow) = (new_domain()?, small_video()?);
    let open = |flow| domain.writer(flow, WriterOptions::default());
    let (first, second, other) = (
        open(&flow)?,
        open(&flow)?,
        changed(VIDEO, json!({ "frame_height": 2 }))?,
    );
    assert!(
        open(&other)
            .unwrap_err()
            .to_string()
            .contains("is being written as v210a 96x8p")
    );
    drop(first);
    assert!(domain.is_active(flow.id())? && domain.collect_garbage()?.is_empty());
    // What a killed writer leaves.
    let copy = std::process::Command::new("cp")
        .arg("-r")
        .arg(path(&domain, &flow, ""))
        .arg(domain.path().join("copy"))
        .status()?;
    drop(second);
    assert!(copy.success() && domain.flows()?.is_empty());
    fs::rename(domain.path().join("copy"), path(&domain, &flow, ""))?;
    assert_eq!(
        (domain.is_active(flow.id())?, domain.collect_garbage()?),
        (false, vec![flow.id()])
    );
    assert_eq!(fs::read_dir(domain.path())?.count(), 0);
    Ok(())
}

#[test]
fn a_damaged_flow_is_refused_with_the_files_name() -> Result<()> {
    type Damage = fn(&File) -> std::io::Result<()>;
    let cases: [(&str, Damage, &str); 8] = [
        ("data", |file| file.set_len(100), "data is truncated"),
        ("data", |file| file.write_all_at(&[2], 0), "has version 2"),
        (
            "data",
            |file| file.write_all_at(&[0], 152),
            "a ring of 0 grains",
        ),
        ("data", |file| file.write_all_at(&[6], 152), "data.5"),
        (
            "data",
            |file| file.write_all_at(&[9], 137),
            "geometry differs",
        ),
        (
            "grains/data.2",
            |file| file.set_len(8192),
            "data.2 is truncated",
        ),
        (
            "grains/data.2",
            |file| file.write_all_at(&[9], 24),
            "data.2 is inconsistent",
        ),
        (
            "flow_def.json",
            |file| file.set_len(30),
            "flow_def.json: not a valid",
        ),
    ];
    for (file, damage, expected) in cases {
        let ((_directory, domain), flow) = (new_domain()?, small_video()?);
        let (mut writer, reader) = (
            domain.writer(&flow, WriterOptions::default())?,
            domain.reader(flow.id())?,
        );
        damage(
            &File::options()
                .write(true)
                .open(path(&domain, &flow, file))?,
        )?;
        let error = domain.reader(flow.id()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        if expected.contains("truncated") {
            assert!(matches!(reader.grain(2, 0, NOW), Err(Error::Invalid(_))));
            assert!(
                writer
                    .open_grain(2)
                    .and_then(|mut grain| grain.commit(1))
                    .is_err()
            );
        }
    }
    Ok(())
}

#[test]
fn definitions_are_read_as_people_save_them_and_mistakes_are_named() -> Result<()> {
    let (directory, _) = new_domain()?;
    let windows = format!(
        "\u{feff}{}",
        AUDIO
            .replace('\n', "\r\n")
            .replace("aaaaaaaa", "AAAAAAAA")
            .replace("48000", "48000.0")
    );
    for bytes in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        fs::write(directory.path().join("flow.json"), bytes)?;
        let flow = Definition::load(directory.path().join("flow.json"))?;
        assert!(flow.id() == Definition::parse(AUDIO)?.id() && flow.json().starts_with('{'));
    }
    for (changes, expected) in [
        (json!({ "id": "1234" }), "not a UUID"),
        (json!({ "tags": {} }), "grouphint"),
        (json!({ "frame_width": 8000 }), "frame_width 8000"),
        (json!({ "media_type": "video/raw" }), "video/raw"),
        (json!({ "grain_rate": { "numerator": 0 } }), "above 0"),
        (
            json!({ "interlace_mode": "interlaced_tff", "grain_rate": { "numerator": 50 } }),
            "not 50/1",
        ),
    ] {
        let error = changed(VIDEO, changes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    Ok(())
}

#[test]
fn a_flow_without_a_writer_is_replaced_if_it_is_damaged_or_has_other_options() -> Result<()> {
    let ((_directory, domain), flow) = (new_domain()?, small_video()?);
    let mut options = WriterOptions::default();
    options.commit_batch = Some(2);
    for is_damaged in [false, true] {
        let writer = domain.writer(&flow, WriterOptions::default())?;
        let mut copy = std::process::Command::new("cp");
        assert!(
            copy.arg("-r")
                .arg(path(&domain, &flow, ""))
                .arg(domain.path().join("copy"))
                .status()?
                .success()
        );
        drop(writer);
        fs::rename(domain.path().join("copy"), path(&domain, &flow, ""))?;
        if is_damaged {
            fs::write(path(&domain, &flow, "grains/data.1"), "")?;
        }
        assert_eq!(domain.writer(&flow, options)?.layout().commit_batch, 2);
    }
    Ok(())
}
