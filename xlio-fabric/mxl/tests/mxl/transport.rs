//! Initiators and targets, driven step by step.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xlio_mxl::fabrics::*;
use xlio_mxl::{Definition, Domain, Ring, Writer, WriterOptions};
use xlio_tests::{Host, guest};

use crate::files::{path, small_video};
use crate::{AUDIO, VIDEO, changed, new_domain};

const NOW: Duration = Duration::ZERO;

struct Rig {
    initiator: Initiator,
    targets: Vec<Target>,
    ids: Vec<TargetId>,
    writer: Writer,
    flow: Definition,
    config: Config,
    /// The targets', then the source's.
    domains: Vec<(tempfile::TempDir, Domain)>,
}

impl Rig {
    fn new(provider: &str, flow: Definition, targets: usize) -> Result<Self> {
        let mut config = Config::new(interfaces(provider, None)?.remove(0))?;
        config.options.peer_timeout = Duration::from_secs(60);
        Self::with(config, flow, targets)
    }

    fn with(config: Config, flow: Definition, targets: usize) -> Result<Self> {
        let domains: Vec<_> = (0..=targets).map(|_| new_domain()).collect::<Result<_>>()?;
        let writer = domains[targets].1.writer(&flow, WriterOptions::default())?;
        let initiator = Initiator::new(domains[targets].1.reader(flow.id())?, &config)?;
        let mut rig = Self {
            initiator,
            targets: Vec::new(),
            ids: Vec::new(),
            writer,
            flow,
            config,
            domains,
        };
        for number in 0..targets {
            rig.targets.push(rig.target(number, &rig.flow)?);
            rig.ids.push(
                rig.initiator
                    .add_target(&TargetInfo::parse(&rig.targets[number].info().to_base64())?)?,
            );
        }
        rig.settle()?;
        Ok(rig)
    }

    fn target(&self, number: usize, flow: &Definition) -> Result<Target> {
        Ok(Target::new(
            self.domains[number]
                .1
                .writer(flow, WriterOptions::default())?,
            &self.config,
        )?)
    }

    /// Drives the initiator and the first `live` targets.
    fn until(
        &mut self,
        live: usize,
        mut is_done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let start = Instant::now();
        while !is_done(self)? {
            ensure!(
                start.elapsed() < Duration::from_secs(60),
                "stuck: {:?}",
                self.initiator.target(self.ids[0])
            );
            self.initiator.progress(Duration::from_micros(200))?;
            self.targets[..live]
                .iter_mut()
                .try_for_each(|target| target.progress(NOW).map(drop))?;
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<()> {
        self.until(self.targets.len(), |rig| Ok(rig.initiator.progress(NOW)?))
    }

    fn status(&self) -> Status {
        self.initiator.target(self.ids[0]).unwrap().0.clone()
    }

    fn write(&mut self, index: u64) -> Result<()> {
        let payload = vec![index as u8; self.writer.layout().ring.unit_size()];
        let mut grain = self.writer.open_grain(index)?;
        grain.write(0, &payload)?;
        Ok(grain.commit(8)?)
    }

    fn send(&mut self, index: u64) -> Result<()> {
        self.write(index)?;
        Ok(self.initiator.send_grain(index, 0..u16::MAX)?)
    }

    /// What upstream's reader would serve, which looks only at flags and slices: `None` if the
    /// grain is invalid, else its valid slices and payload.
    fn served(&self, target: usize, index: u64) -> Result<Option<(u8, Vec<u8>)>> {
        let file = fs::read(path(
            &self.domains[target].1,
            &self.flow,
            &format!("grains/data.{}", index % 5),
        ))?;
        Ok((file[16] & 1 == 0).then(|| (file[26], file[8192..].into())))
    }
}

/// Sends a grain or 5000 samples that no other `round` has, and checks each live target's copy.
fn carry_noise(rig: &mut Rig, round: u64) -> Result<()> {
    let ring = rig.writer.layout().ring;
    let count = if matches!(ring, Ring::Samples { .. }) {
        5000
    } else {
        1
    };
    let noise = |at: usize| ((at as u64 + round).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    let bytes: Vec<u8> = (0..count * ring.unit_size()).map(noise).collect();
    let index = round * count as u64;
    if let Ring::Grains { slices, .. } = ring {
        let mut grain = rig.writer.open_grain(index)?;
        grain.write(0, &bytes)?;
        grain.commit(slices)?;
        rig.initiator.send_grain(index, 0..slices)?;
    } else {
        rig.writer.write_samples(index, &bytes)?;
        rig.initiator.send_samples(index, count)?;
    }
    rig.settle()?;
    for (_, domain) in &rig.domains[..rig.targets.len()] {
        let (reader, mut found) = (domain.reader(rig.flow.id())?, vec![0; bytes.len()]);
        match ring {
            Ring::Grains { .. } => reader.grain(index, u16::MAX, NOW)?.read(0, &mut found)?,
            Ring::Samples { .. } => reader.samples(index, &mut found, NOW)?,
        }
        assert!(found == bytes, "{ring:?} differs at {index}");
    }
    Ok(())
}

#[test]
fn each_medium_goes_over_verbs_to_three_targets_and_to_one() -> Result<()> {
    guest::test(|| {
        let data = json!({ "format": "urn:x-nmos:format:data", "media_type": "video/smpte291" });
        for flow in [
            small_video()?,
            Definition::parse(AUDIO)?,
            changed(VIDEO, data)?,
        ] {
            let mut rig = Rig::new("verbs", flow, 3)?;
            assert!(
                rig.targets
                    .iter()
                    .all(|target| target.info().provider() == "verbs")
            );
            (1..=2).try_for_each(|round| carry_noise(&mut rig, round))?;
            for id in rig.ids.split_off(1) {
                rig.initiator.remove_target(id);
            }
            rig.targets.truncate(1);
            // Once round the ring.
            (3..=7).try_for_each(|round| carry_noise(&mut rig, round))?;
        }
        Ok(())
    })
}

/// These are large enough to be spliced into a socket, and to fill it.
#[test]
fn full_hd_grains_arrive_whole_at_two_targets() -> Result<()> {
    on_shm_and_tcp(|provider| {
        let flow = changed(VIDEO, json!({ "media_type": "video/v210a" }))?;
        let mut rig = Rig::new(provider, flow, 2)?;
        (1..=2).try_for_each(|round| carry_noise(&mut rig, round))
    })
}

fn whole(index: u64) -> Option<(u8, Vec<u8>)> {
    Some((8, vec![index as u8; 8 * (256 + 128)]))
}

fn on_shm_and_tcp(test: impl Fn(&str) -> Result<()> + Sync) -> Result<()> {
    Host::alone()?.enter(|| test("shm").and_then(|()| test("tcp")))
}

#[test]
fn slices_arrive_in_both_planes_as_they_are_sent() -> Result<()> {
    on_shm_and_tcp(|provider| {
        let mut rig = Rig::new(provider, small_video()?, 1)?;
        rig.write(7)?;
        rig.initiator.send_grain(7, 0..3)?;
        rig.settle()?;
        let planes = [
            vec![7; 3 * 256],
            vec![0; 5 * 256],
            vec![7; 3 * 128],
            vec![0; 5 * 128],
        ]
        .concat();
        assert_eq!(rig.served(0, 7)?, Some((3, planes)));
        rig.initiator.send_grain(7, 5..8)?;
        rig.settle()?;
        assert_eq!(rig.served(0, 7)?, whole(7));
        Ok(())
    })
}

#[test]
fn skipped_unfinished_and_overwritten_grains_are_invalid_and_counted() -> Result<()> {
    on_shm_and_tcp(|provider| {
        let mut rig = Rig::new(provider, small_video()?, 1)?;
        for index in 10..15 {
            rig.send(index)?;
            rig.settle()?;
        }
        rig.write(16)?;
        rig.initiator.send_grain(16, 0..4)?;
        rig.settle()?;
        // The source comes round before the transfer has been seen to end.
        rig.send(17)?;
        rig.writer.open_grain(22)?.write(0, &[22; 64])?;
        rig.settle()?;
        rig.send(18)?;
        rig.settle()?;
        let served: Vec<_> = (14..=18)
            .map(|index| rig.served(0, index))
            .collect::<Result<_>>()?;
        assert_eq!(served, [whole(14), None, None, None, whole(18)]);
        assert_eq!(
            (
                rig.targets[0].statistics().lost,
                rig.initiator.target(rig.ids[0]).unwrap().1.lost
            ),
            (3, 3)
        );
        Ok(())
    })
}

#[test]
fn a_stopped_or_dead_target_does_not_stall_the_others() -> Result<()> {
    on_shm_and_tcp(|provider| {
        let mut rig = Rig::new(provider, small_video()?, 3)?;
        for index in 1..40 {
            rig.send(index)?;
            rig.until(if index < 5 { 3 } else { 1 }, |rig| {
                Ok(rig.targets[0].flow().head()? == index)
            })?;
            assert_eq!(rig.served(0, index)?, whole(index));
            if index == 20 {
                rig.targets.pop();
            }
        }
        rig.settle()?;
        assert!(matches!(
            rig.initiator.target(rig.ids[2]),
            Some((Status::Down(_), _))
        ));
        assert_eq!(
            (rig.targets[0].statistics().lost, rig.served(1, 39)?),
            (0, whole(39))
        );
        let slow = rig.targets[1].statistics();
        assert_eq!(
            rig.initiator
                .target(rig.ids[2])
                .map(|(_, sent)| sent.lost + sent.transfers),
            Some(39)
        );
        assert!(
            slow.lost > 20 && slow.lost + slow.transfers == 39,
            "{slow:?}"
        );
        for index in 35..39 {
            assert!([None, whole(index)].contains(&rig.served(1, index)?));
        }
        assert!(
            rig.initiator.remove_target(rig.ids[0]) && !rig.initiator.remove_target(rig.ids[0])
        );
        rig.until(0, |rig| {
            Ok(rig.targets[0].progress(NOW)? == Some(Arrival::Disconnected))
        })
    })
}

#[test]
fn another_geometry_or_a_second_initiator_is_refused() -> Result<()> {
    let mut rig = Rig::new("shm", small_video()?, 1)?;
    let mut second = Initiator::new(rig.domains[1].1.reader(rig.flow.id())?, &rig.config)?;
    let id = second.add_target(rig.targets[0].info())?;
    rig.until(1, |_| Ok(second.progress(NOW)?))?;
    assert!(
        matches!(second.target(id), Some((Status::Down(why), _)) if why.contains("another initiator"))
    );

    rig.targets.clear();
    // Its grains have the same size.
    let other = changed(
        VIDEO,
        json!({ "frame_width": 94, "frame_height": 8, "media_type": "video/v210a" }),
    )?;
    rig.targets.push(rig.target(0, &other)?);
    rig.until(1, |rig| Ok(matches!(rig.status(), Status::Mismatched(why) if why.contains("96x8p") && why.contains("94x8p"))))
}

#[test]
fn a_target_that_closed_without_answering_is_called_again() -> Result<()> {
    on_shm_and_tcp(|provider| {
        let mut rig = Rig::new(provider, small_video()?, 1)?;
        rig.initiator.remove_target(rig.ids[0]);
        rig.targets.clear();
        rig.targets.push(rig.target(0, &rig.flow)?);
        let mut other = Initiator::new(rig.domains[1].1.reader(rig.flow.id())?, &rig.config)?;
        for initiator in [&mut other, &mut rig.initiator] {
            rig.ids[0] = initiator.add_target(rig.targets[0].info())?;
            initiator.progress(Duration::from_millis(20))?;
        }
        // It takes both links, and answers only the first.
        rig.until(0, |rig| Ok(rig.targets[0].progress(NOW)?.is_some()))?;
        rig.targets.clear();
        rig.targets.push(rig.target(0, &rig.flow)?);
        rig.until(1, |rig| Ok(rig.status() == Status::Connected))?;
        rig.send(7)?;
        rig.settle()?;
        assert_eq!(rig.served(0, 7)?, whole(7));
        Ok(())
    })
}

/// The SDK's demo makes no call while its source is idle.
#[test]
fn an_initiator_that_pauses_for_longer_than_the_timeout_loses_nothing() -> Result<()> {
    Host::alone()?.enter(|| {
        let config = Config::new(interfaces("ofi:tcp", Some("127.0.0.1"))?.remove(0))?;
        let pause = config.options.peer_timeout * 3 / 2;
        let mut rig = Rig::with(config, small_video()?, 1)?;
        carry_noise(&mut rig, 1)?;
        let start = Instant::now();
        while start.elapsed() < pause {
            let arrival = rig.targets[0].progress(Duration::from_millis(10))?;
            assert!(!matches!(arrival, Some(Arrival::Disconnected)));
        }
        carry_noise(&mut rig, 2)
    })
}

#[test]
fn an_older_batch_of_audio_leaves_the_samples_before_it() -> Result<()> {
    let ((_directory, domain), flow) = (new_domain()?, Definition::parse(AUDIO)?);
    let mut writer = domain.writer(&flow, WriterOptions::default())?;
    for head in [100_480, 100_960, 101_440, 100_960] {
        writer.write_samples(head, &[7; 480 * 8])?;
    }
    let (reader, mut found) = (domain.reader(flow.id())?, [0; 960 * 8]);
    reader.samples(100_960, &mut found, NOW)?;
    assert!(found == [7; 960 * 8]);
    // After a step back by more than the ring, those samples belong to another time.
    writer.write_samples(50_000, &[9; 480 * 8])?;
    let mut before = vec![1; 4000 * 8];
    reader.samples(49_520, &mut before, NOW)?;
    assert!(before.iter().all(|&byte| byte == 0));
    Ok(())
}

#[test]
fn audio_is_split_to_fit_and_a_gap_is_silence() -> Result<()> {
    on_shm_and_tcp(|provider| {
        let mut rig = Rig::new(provider, Definition::parse(AUDIO)?, 1)?;
        let samples: Vec<u8> = (0..9000 * 8).map(|byte| (byte % 251 + 1) as u8).collect();
        for head in [9000, 18_000, 27_000, 36_100] {
            rig.writer.write_samples(head, &samples)?;
            rig.initiator.send_samples(head, 9000)?;
            rig.settle()?;
        }
        let (reader, mut found) = (
            rig.domains[0].1.reader(rig.flow.id())?,
            vec![1; samples.len()],
        );
        reader.samples(36_100, &mut found, NOW)?;
        assert!(found == samples);
        reader.samples(27_100, &mut found[..800], NOW)?;
        assert!(found[..800] == [0; 800] && rig.targets[0].statistics().lost == 100);
        Ok(())
    })
}

#[test]
fn target_info_has_upstreams_shape_and_survives_pasting() -> Result<()> {
    Host::alone()?.enter(|| {
        let ((_directory, domain), mut config) = (
            new_domain()?,
            Config::new(interfaces("tcp", Some("127.0.0.1"))?.remove(0))?,
        );
        config.service = Some("13120".into());
        let target = Target::new(
            domain.writer(&Definition::parse(AUDIO)?, WriterOptions::default())?,
            &config,
        )?;
        let (info, base64) = (target.info(), target.info().to_base64());
        let mut json: Value = serde_json::from_str(&info.to_json())?;
        assert_eq!(
            [&json["addressFormat"], &json["fabricAddress"]],
            [&json!(2), &json!("AgAzQH8AAAEAAAAAAAAAAA==")]
        );
        assert_eq!(
            json["bounceBufferInfo"],
            json!({ "entryCount": "41", "entrySize": "3856" })
        );
        let wrapped = base64
            .as_bytes()
            .chunks(76)
            .map(String::from_utf8_lossy)
            .collect::<Vec<_>>()
            .join("\r\n  ");
        for text in [
            wrapped,
            format!("Target info:  {base64}\n"),
            format!("'{}'", base64.trim_end_matches('=')),
            format!("\u{feff}{json:#}"),
        ] {
            assert_eq!(&TargetInfo::parse(&text)?, info);
        }
        assert!(TargetInfo::parse(&base64[..100]).is_err());
        json["fabricAddress"] = json!("AgAz");
        assert!(TargetInfo::parse(&json.to_string()).is_err());
        json["regions"][0]["rkey"] = json!("12x");
        let error = TargetInfo::parse(&json.to_string()).unwrap_err();
        assert!(
            error.to_string().contains("\"12x\" is not a 64-bit number"),
            "{error}"
        );
        Ok(())
    })
}

#[test]
fn stored_target_info_still_opens() -> Result<()> {
    for (text, flow, address) in [
        (
            include_str!("samples/audio.target_info.json"),
            AUDIO,
            "tcp://127.0.0.1:25106",
        ),
        (
            include_str!("samples/video.target_info.json"),
            VIDEO,
            "shm://mxl-41584be2955eeac7",
        ),
    ] {
        let info = TargetInfo::parse(text)?;
        assert_eq!(info.sdk_address(), None);
        assert_eq!(info.flow(), Definition::parse(flow)?.id());
        assert_eq!(info.address().to_string(), address);
        let (stored, now): (Value, Value) = (text.parse()?, info.to_json().parse()?);
        for (key, value) in stored.as_object().unwrap() {
            assert_eq!(&now[key], value, "{key}");
        }
    }
    Ok(())
}

#[test]
fn the_sdks_target_info_opens_and_is_written_back_unchanged() -> Result<()> {
    let text = include_str!("samples/video.sdk_target_info.json");
    let info = TargetInfo::parse(text)?;
    assert_eq!(info.sdk_address().as_deref(), Some("tcp://127.0.0.1:13120"));
    assert_eq!(info.to_json(), text.trim());
    Ok(())
}

#[test]
fn a_grain_whose_initiator_went_away_is_invalid() -> Result<()> {
    let mut rig = Rig::new("shm", small_video()?, 1)?;
    for index in 1..=5 {
        rig.send(index)?;
        rig.settle()?;
    }
    // Its header and payload land, and are never announced.
    rig.send(6)?;
    rig.initiator.remove_target(rig.ids[0]);
    rig.ids[0] = rig.initiator.add_target(rig.targets[0].info())?;
    rig.until(1, |rig| Ok(rig.status() == Status::Connected))?;
    rig.send(7)?;
    rig.settle()?;
    assert_eq!([rig.served(0, 6)?, rig.served(0, 7)?], [None, whole(7)]);
    Ok(())
}

#[test]
fn requested_grains_are_never_skipped_and_a_full_queue_refuses() -> Result<()> {
    Host::alone()?.enter(|| {
        let mut rig = Rig::new("tcp", small_video()?, 1)?;
        (1000..1005).try_for_each(|index| rig.write(index))?;
        // The source has none after these five, so the rest go as invalid.
        let refusal = (1000..10_000)
            .find_map(|index| Some((index, rig.initiator.transfer_grain(index, 0..8).err()?)));
        let Some((end @ 5096.., xlio_mxl::Error::QueueFull)) = refusal else {
            panic!("{refusal:?}");
        };
        let mut arrived = Vec::new();
        rig.until(0, |rig| {
            while let Some(arrival) = rig.targets[0].progress(NOW)? {
                if let Arrival::Grain {
                    index,
                    valid_slices,
                    ..
                } = arrival
                {
                    arrived.push((index, valid_slices));
                }
            }
            Ok(rig.initiator.progress(NOW)?)
        })?;
        let wanted = (1000..end).map(|index| (index, if index < 1005 { 8 } else { 0 }));
        assert_eq!(arrived, wanted.collect::<Vec<_>>());
        Ok(rig.initiator.transfer_grain(end, 0..8)?)
    })
}
