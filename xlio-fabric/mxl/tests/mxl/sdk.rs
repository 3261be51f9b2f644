//! Each of our ends against a peer that speaks only the SDK's protocol.

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use rustix::process::Signal;
use serde_json::json;
use xlio_mxl::fabrics::*;
use xlio_mxl::{Definition, Domain, Writer, WriterOptions};
use xlio_tests::{Host, guest, wait_until};

use crate::files::{path, small_video};
use crate::peer::{PROGRAM, Peer, header};
use crate::{AUDIO, new_domain};

const NOW: Duration = Duration::ZERO;
/// Of `small_video`: 8 slices, in planes of 256 and 128 bytes a slice.
const SIZE: usize = 8 * (256 + 128);

fn config([provider, node]: [&str; 2]) -> Result<Config> {
    let mut config = Config::new(interfaces(provider, Some(node))?.remove(0))?;
    config.options.peer_timeout = Duration::from_secs(60);
    Ok(config)
}

fn picture(index: u64) -> Vec<u8> {
    (0..SIZE)
        .map(|at| (at as u64 % 251 + index) as u8)
        .collect()
}

/// A bounce entry of stereo samples that no other head has.
fn entry(head: u64, count: u64) -> Vec<u8> {
    let samples =
        (0..2).flat_map(|channel| (head - count..head).map(move |at| (at * 2 + channel) as f32));
    let header = [head, count].map(u64::to_le_bytes).concat();
    header
        .into_iter()
        .chain(samples.flat_map(f32::to_le_bytes))
        .collect()
}

/// Our target, and all that it has reported.
struct Receiving {
    target: Target,
    arrivals: Vec<Arrival>,
    domain: (tempfile::TempDir, Domain),
}

impl Receiving {
    fn new(place: [&str; 2], flow: &Definition) -> Result<Self> {
        let domain = new_domain()?;
        let writer = domain.1.writer(flow, WriterOptions::default())?;
        let target = Target::new(writer, &config(place)?)?;
        Ok(Self {
            target,
            arrivals: Vec::new(),
            domain,
        })
    }

    fn progress(&mut self) -> Result<()> {
        while let Some(arrival) = self.target.progress(NOW)? {
            self.arrivals.push(arrival);
        }
        Ok(())
    }

    fn until(&mut self, is_it: impl Fn(&Arrival) -> bool) -> Result<()> {
        wait_until("the arrival", || {
            self.progress().map(|()| self.arrivals.iter().any(&is_it))
        })?;
        self.arrivals.clear();
        Ok(())
    }

    fn call(&mut self, place: [&str; 2]) -> Result<Peer> {
        Peer::initiator(place, &self.target.info().to_json(), &mut || {
            self.progress()
        })
    }

    /// Writes slices as the SDK does. The source's header says that the grain is complete.
    fn send(
        &mut self,
        peer: &mut Peer,
        index: u64,
        flags: u32,
        slices: Range<usize>,
    ) -> Result<()> {
        let mut grain = header(index, flags, SIZE, [8, 8]);
        grain.resize(8192, 0);
        grain.extend(picture(index));
        let (slot, Range { start, end }) = (index as usize % 5, slices);
        let data = Some((end << 16 | slot) as u32);
        let first = if start == 0 { 0 } else { 8192 + start * 256 };
        let writes = match (start, end) {
            (0, 8) => vec![(0..grain.len(), data)],
            _ => vec![
                (first..8192 + end * 256, None),
                (10240 + start * 128..10240 + end * 128, data),
            ],
        };
        for (mut bytes, data) in writes {
            // The `shm` of libfabric 1.17, which the SDK cannot use, never completes an empty write.
            bytes.end += usize::from(bytes.is_empty() && peer.info["provider"] == "shm");
            peer.write((slot, bytes.start), &grain[bytes], data, &mut || {
                self.progress()
            })?;
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        peer: &mut Peer,
        wanted: u64,
        flags: u32,
        slices: Range<usize>,
    ) -> Result<()> {
        self.send(peer, wanted, flags, slices.clone())?;
        self.until(|it| matches!(*it, Arrival::Grain { index, valid_slices, .. } if (index, valid_slices.into()) == (wanted, slices.end)))
    }

    /// What the SDK's reader would serve: `None` if the grain is invalid, else its slices and payload.
    fn served(&self, index: u64) -> Result<Option<(u8, Vec<u8>)>> {
        let name = format!("grains/data.{}", index % 5);
        let file = fs::read(path(&self.domain.1, self.target.flow().definition(), &name))?;
        Ok((file[16] & 1 == 0).then(|| (file[26], file[8192..].into())))
    }
}

fn our_target_takes_grains(place: [&str; 2]) -> Result<()> {
    let mut ours = Receiving::new(place, &small_video()?)?;
    let mut peer = ours.call(place)?;
    for index in 10..16 {
        ours.deliver(&mut peer, index, 0, 0..8)?;
        assert_eq!(ours.served(index)?, Some((8, picture(index))));
    }
    ours.deliver(&mut peer, 16, 0, 0..3)?;
    assert_eq!(ours.served(16)?.map(|(slices, _)| slices), Some(3));
    ours.deliver(&mut peer, 16, 0, 3..8)?;
    ours.deliver(&mut peer, 17, 1, 0..0)?;
    // Slices without their header, and then a grain that is left unfinished.
    ours.send(&mut peer, 18, 0, 4..8)?;
    ours.deliver(&mut peer, 19, 0, 0..4)?;
    ours.deliver(&mut peer, 20, 0, 0..8)?;
    let served: Vec<_> = (16..=20)
        .map(|index| ours.served(index))
        .collect::<Result<_>>()?;
    assert_eq!(
        served,
        [
            Some((8, picture(16))),
            None,
            None,
            None,
            Some((8, picture(20)))
        ]
    );
    assert_eq!(
        (ours.target.flow().head()?, ours.target.statistics().lost),
        (20, 3)
    );

    let mut other_format = header(21, 0, SIZE / 2, [4, 4]);
    other_format.resize(8192, 0);
    peer.write((1, 0), &other_format, Some(4 << 16 | 1), &mut || {
        ours.progress()
    })?;
    ours.until(|it| matches!(it, Arrival::Refused(why) if why.contains("the flows differ")))?;
    assert_eq!((ours.target.flow().head()?, ours.served(16)?), (20, None));
    Ok(ours.domain.1.reader(small_video()?.id()).map(drop)?)
}

fn our_target_takes_samples(place: [&str; 2]) -> Result<()> {
    let flow = Definition::parse(AUDIO)?;
    let mut ours = Receiving::new(place, &flow)?;
    let mut peer = ours.call(place)?;
    let reader = ours.domain.1.reader(flow.id())?;
    // The second batch straddles the end of the ring, and the third follows a gap.
    for (number, wanted, count) in [(0, 19_400, 480), (1, 19_500, 100), (40, 20_000, 480)] {
        let bytes = entry(wanted, count);
        peer.write((number, 0), &bytes, Some(number as u32), &mut || {
            ours.progress()
        })?;
        ours.until(|it| matches!(*it, Arrival::Samples { head, .. } if head == wanted))?;
        let mut found = vec![0; bytes.len() - 16];
        reader.samples(wanted, &mut found, NOW)?;
        assert!(found == bytes[16..]);
    }
    assert_eq!(ours.target.statistics().lost, 20);
    Ok(())
}

/// Our initiator, feeding a peer.
struct Sending {
    initiator: Initiator,
    id: TargetId,
    peer: Peer,
    writer: Writer,
    directory: tempfile::TempDir,
}

impl Sending {
    fn new(place: [&str; 2], flow: &Definition, peer: Peer) -> Result<Self> {
        Self::with_config(&config(place)?, flow, peer)
    }

    fn with_config(config: &Config, flow: &Definition, peer: Peer) -> Result<Self> {
        let (directory, domain) = new_domain()?;
        let writer = domain.writer(flow, WriterOptions::default())?;
        let mut initiator = Initiator::new(domain.reader(flow.id())?, config)?;
        let id = initiator.add_target(&TargetInfo::parse(&peer.info.to_string())?)?;
        wait_until("the first attempt ends", || Ok(initiator.progress(NOW)?))?;
        Ok(Self {
            initiator,
            id,
            peer,
            writer,
            directory,
        })
    }

    /// The immediate data of the next writes.
    fn data<const N: usize>(&mut self) -> Result<[u32; N]> {
        let mut found = [0; N];
        for data in &mut found {
            *data = self
                .peer
                .line(&mut || Ok(self.initiator.progress(NOW).map(drop)?))?
                .parse()?;
        }
        Ok(found)
    }

    fn commit(&mut self, index: u64) -> Result<()> {
        let mut grain = self.writer.open_grain(index)?;
        grain.write(0, &picture(index))?;
        Ok(grain.commit(8)?)
    }

    fn send(&mut self, index: u64, slices: Range<u16>) -> Result<()> {
        self.commit(index)?;
        Ok(self.initiator.send_grain(index, slices)?)
    }

    fn has(&self, index: u64, flags: u32, valid: u16) -> Result<bool> {
        let region = self.peer.region(index as usize % 3)?;
        Ok(region.starts_with(&header(index, flags, SIZE, [8, valid]))
            && (valid != 8 || region[8192..] == picture(index)))
    }
}

/// From a ring of 5 into one of 3.
fn our_initiator_sends_grains(place: [&str; 2]) -> Result<()> {
    let mut ours = Sending::new(
        place,
        &small_video()?,
        Peer::target(place, 3, 8192 + SIZE, false)?,
    )?;
    assert_eq!(ours.initiator.protocol(ours.id), Some(Protocol::Sdk));
    for index in 6..12 {
        ours.send(index, 0..8)?;
        assert!(ours.data()? == [8 << 16 | (index as u32 % 3)] && ours.has(index, 0, 8)?);
    }
    ours.send(12, 0..3)?;
    assert!(ours.data()? == [3 << 16] && ours.has(12, 0, 3)?);
    let region = ours.peer.region(0)?;
    let is_new = |at: usize| region[8192 + at] == picture(12)[at];
    assert_eq!(
        [767, 768, 2048 + 383, 2048 + 384].map(is_new),
        [true, false, true, false]
    );
    ours.initiator.send_grain(12, 3..8)?;
    assert!(ours.data()? == [8 << 16] && ours.has(12, 0, 8)?);

    ours.writer.open_grain(13)?.commit_invalid()?;
    ours.initiator.send_grain(13, 0..0)?;
    assert!(ours.data()? == [1] && ours.has(13, 1, 0)?);
    // The SDK's target would serve grain 11 as 14.
    ours.send(15, 0..8)?;
    assert!(ours.data()? == [2, 8 << 16] && ours.has(14, 1, 0)? && ours.has(15, 0, 8)?);
    Ok(())
}

fn our_initiator_sends_samples(place: [&str; 2]) -> Result<()> {
    let peer = Peer::target(place, 41, 3856, true)?;
    let mut ours = Sending::new(place, &Definition::parse(AUDIO)?, peer)?;
    for (head, count) in [(19_500, 500), (19_700, 100)] {
        ours.writer.write_samples(head, &entry(head, count)[16..])?;
        ours.initiator.send_samples(head, count as usize)?;
    }
    assert_eq!(ours.data()?, [0, 1, 2, 3]);
    let silence = [&entry(19_600, 100)[..16], &[0; 800]].concat();
    let entries = [
        entry(19_480, 480),
        entry(19_500, 20),
        silence,
        entry(19_700, 100),
    ];
    for (number, entry) in entries.iter().enumerate() {
        assert!(
            ours.peer.region(number)?.starts_with(entry),
            "entry {number}"
        );
    }
    Ok(())
}

fn both_roles(place: [&str; 2]) -> Result<()> {
    our_target_takes_grains(place)?;
    our_target_takes_samples(place)?;
    our_initiator_sends_grains(place)?;
    our_initiator_sends_samples(place)
}

const TCP: [&str; 2] = ["tcp", "127.0.0.1"];

#[test]
fn both_roles_on_tcp() -> Result<()> {
    Host::alone()?.enter(|| both_roles(TCP).and_then(|()| both_roles(["tcp", "::1"])))
}

fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

#[test]
fn both_roles_on_shm() -> Result<()> {
    Host::alone()?.enter(|| both_roles(["shm", &host_name()]))
}

#[test]
fn on_shm_a_second_initiator_neither_writes_nor_does_harm_by_leaving() -> Result<()> {
    let host = host_name();
    let place = ["shm", &host];
    Host::alone()?.enter(|| {
        let (flow, (_directory, source)) = (small_video()?, new_domain()?);
        let (mut ours, _writer) = (
            Receiving::new(place, &flow)?,
            source.writer(&flow, WriterOptions::default())?,
        );
        let mut native = Initiator::new(source.reader(flow.id())?, &config(place)?)?;
        native.add_target(ours.target.info())?;
        wait_until("it is let in", || {
            ours.progress().and(Ok(native.progress(NOW)?))
        })?;
        let (mut second, mut since) = (ours.call(place)?, None);
        let written = second.write((0, 8192), &[9; 64], Some(8 << 16), &mut || {
            native.progress(NOW)?;
            ensure!(
                since.get_or_insert_with(Instant::now).elapsed().as_millis() < 300,
                "unanswered"
            );
            ours.progress()
        });
        assert!(written.is_err() && ours.served(0)? == Some((0, vec![0; SIZE])));
        drop((second, native));
        ours.until(|it| *it == Arrival::Disconnected)?;
        let mut third = ours.call(place)?;
        ours.deliver(&mut third, 10, 0, 0..8)
    })
}

#[test]
fn both_roles_on_verbs() -> Result<()> {
    std::sync::LazyLock::force(&PROGRAM);
    guest::test(|| {
        let place = ["verbs", &guest::ADDRESS.to_string()];
        both_roles(place)?;
        resolving_an_address_holds_up_nothing(a_target_outlives_restarts_of_the_source(place)?)
    })
}

/// The guest has no route to the second target.
fn resolving_an_address_holds_up_nothing(mut ours: Sending) -> Result<()> {
    let mut info = ours.peer.info.clone();
    let address = xlio_fabric_abi::socket_address_bytes(([198, 18, 9, 9], 9).into());
    info["fabricAddress"] = STANDARD.encode(address).into();
    let info = TargetInfo::parse(&info.to_string())?;
    let down = ours.initiator.add_target(&info)?;
    let has = |ours: &mut Sending, is_it: fn(&Status) -> bool| {
        ours.initiator.progress(NOW)?;
        Ok(ours
            .initiator
            .target(down)
            .is_some_and(|(status, _)| is_it(status)))
    };
    wait_until("progress returns before the address is resolved", || {
        ours.initiator.update_target(down, &info)?;
        has(&mut ours, |status| *status == Status::Connecting)
    })?;
    wait_until("it is down", || {
        has(&mut ours, |status| matches!(status, Status::Down(_)))
    })?;
    Ok(())
}

#[test]
fn a_target_that_stalls_is_down_but_keeps_its_connection() -> Result<()> {
    Host::alone()?.enter(|| {
        let mut config = config(TCP)?;
        config.options.peer_timeout = Duration::from_secs(3);
        let peer = Peer::target(TCP, 3, 8192 + SIZE, false)?;
        let mut ours = Sending::with_config(&config, &small_video()?, peer)?;
        ours.peer.signal(Signal::STOP)?;
        // Enough to fill the sockets' buffers.
        let mut index = 5;
        wait_until("it is down", || {
            for _ in 0..100 {
                index += 1;
                ours.send(index, 0..8)?;
                ours.initiator.progress(NOW)?;
            }
            Ok(matches!(
                ours.initiator.target(ours.id),
                Some((Status::Down(_), _))
            ))
        })?;
        assert_eq!(ours.initiator.protocol(ours.id), Some(Protocol::Sdk));
        assert!(ours.initiator.progress(NOW)?, "it holds up other targets");
        ours.peer.signal(Signal::CONT)?;
        wait_until("the last grain arrives", || {
            ours.initiator.progress(NOW)?;
            ours.has(index, 0, 8)
        })?;
        assert!(matches!(
            ours.initiator.target(ours.id),
            Some((Status::Connected, _))
        ));
        Ok(())
    })
}

/// The peer takes one connection in its life, as the SDK's target does on any one port.
fn a_target_outlives_restarts_of_the_source(place: [&str; 2]) -> Result<Sending> {
    let (flow, peer) = (small_video()?, Peer::target(place, 3, 8192 + SIZE, false)?);
    let larger = crate::changed(
        crate::VIDEO,
        json!({ "frame_width": 96, "frame_height": 16 }),
    )?;
    let mut ours = Sending::new(place, &flow, peer)?;
    let domain = Domain::open(&ours.directory)?;
    for (index, next) in [(10, &flow), (12, &larger), (20, &flow), (22, &flow)] {
        if ours.writer.layout().ring.unit_size() == SIZE {
            ours.commit(index)?;
            wait_until("the grain arrives", || {
                ours.initiator.follow(NOW)?;
                ours.has(index, 0, 8)
            })?;
        } else {
            wait_until("the flows are found to differ", || {
                ours.initiator.follow(NOW)?;
                Ok(matches!(
                    ours.initiator.target(ours.id),
                    Some((Status::Mismatched(_), _))
                ))
            })?;
            ours.writer.open_grain(index)?.commit(1)?;
            ours.initiator.follow(NOW)?;
        }
        drop(ours.writer);
        ours.writer = domain.writer(next, WriterOptions::default())?;
    }
    // What fell between the last two writers is invalid, and not an older picture.
    assert!(ours.has(20, 1, 0)? && ours.has(21, 1, 0)?);
    Ok(ours)
}

#[test]
fn a_restart_of_the_source_keeps_the_connection() -> Result<()> {
    Host::alone()?.enter(|| {
        a_target_outlives_restarts_of_the_source(TCP)?;
        a_target_outlives_restarts_of_the_source(["shm", &host_name()]).map(drop)
    })
}

#[test]
fn a_target_of_another_size_is_a_mismatch() -> Result<()> {
    Host::alone()?.enter(|| {
        for (flow, size, is_audio, reason) in [
            (
                small_video()?,
                8192 + 2048,
                false,
                "have 3072 bytes, the target's 2048",
            ),
            (small_video()?, 3856, true, "only one of them is audio"),
            (
                Definition::parse(AUDIO)?,
                16 + 4 * 3 * 101,
                true,
                "batches of 1212 bytes",
            ),
        ] {
            let ours = Sending::new(TCP, &flow, Peer::target(TCP, 3, size, is_audio)?)?;
            let status = ours.initiator.target(ours.id);
            assert!(
                matches!(status, Some((Status::Mismatched(why), _)) if why.contains(reason)),
                "{status:?}"
            );
        }
        Ok(())
    })
}

#[test]
fn a_caller_without_the_keys_changes_nothing_and_keeps_nobody_out() -> Result<()> {
    Host::alone()?.enter(|| {
        let mut ours = Receiving::new(TCP, &small_video()?)?;
        let (mut wrong, _silent) = (ours.call(TCP)?, ours.call(TCP)?);
        wrong.info["regions"][0]["rkey"] = json!("1");
        assert!(ours.send(&mut wrong, 10, 0, 0..8).is_err());
        ours.until(|it| matches!(it, Arrival::Refused(why) if why.contains("may be old")))?;
        assert_eq!(ours.served(10)?, Some((0, vec![0; SIZE])));

        let mut peer = ours.call(TCP)?;
        ours.deliver(&mut peer, 10, 0, 0..8)?;
        ours.deliver(&mut peer, 11, 0, 0..8)?;
        drop(peer);
        ours.until(|it| *it == Arrival::Disconnected)?;
        // Immediate data that follows no header, which on `verbs` needs no key.
        let mut peer = ours.call(TCP)?;
        peer.write((0, 0), &[], Some(8 << 16), &mut || ours.progress())?;
        ours.progress()?;
        assert_eq!((&ours.arrivals, ours.target.flow().head()?), (&vec![], 11));
        assert_eq!(ours.served(10)?, Some((8, picture(10))));
        Ok(())
    })
}

#[test]
fn a_grain_that_is_cut_off_is_invalid() -> Result<()> {
    Host::alone()?.enter(|| {
        let mut ours = Receiving::new(TCP, &small_video()?)?;
        let mut peer = ours.call(TCP)?;
        ours.deliver(&mut peer, 10, 0, 0..8)?;
        // Its header says that the grain is complete.
        peer.write(
            (1, 0),
            &[header(11, 0, SIZE, [8, 8]), vec![0; 8500]].concat(),
            None,
            &mut || ours.progress(),
        )?;
        drop(peer);
        ours.until(|it| *it == Arrival::Disconnected)?;
        assert_eq!(ours.served(11)?, None);
        Ok(())
    })
}

#[test]
fn an_initiator_by_one_protocol_keeps_out_one_by_the_other() -> Result<()> {
    Host::alone()?.enter(|| {
        let (flow, (_directory, source)) = (small_video()?, new_domain()?);
        let (mut ours, _writer) = (Receiving::new(TCP, &flow)?, source.writer(&flow, WriterOptions::default())?);
        let mut native = Initiator::new(source.reader(flow.id())?, &config(TCP)?)?;
        let (mut peer, mut index) = (ours.call(TCP)?, 0);
        ours.deliver(&mut peer, 100, 0, 0..8)?;
        let id = native.add_target(ours.target.info())?;
        wait_until("it is refused", || {
            index += 1;
            ours.deliver(&mut peer, 100 + index, 0, 0..8)?;
            native.progress(NOW)?;
            Ok(matches!(native.target(id), Some((Status::Down(why), _)) if why.contains("another initiator")))
        })?;
        drop(peer);
        wait_until("it is let in", || {
            ours.progress()?;
            native.progress(NOW)?;
            Ok(native.protocol(id) == Some(Protocol::Native))
        })?;
        let info = ours.target.info().to_json();
        let second = Peer::initiator(TCP, &info, &mut || ours.progress().and(Ok(native.progress(NOW).map(drop)?)));
        assert!(second.is_err() && matches!(ours.arrivals.last(), Some(Arrival::Refused(_))));
        Ok(())
    })
}
