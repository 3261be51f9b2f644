//! Sends datagrams: whole, in fragments, or cut to a segment size.

use std::io::IoSlice;

use xlio_ring::{Ring, TxFrame, checksum};

use crate::env::{Env, RingFull};
use crate::secret::Purpose;
use crate::wire::ip::Fragment;
use crate::wire::{FlowKey, MAX_HEADERS, Template, UDP};
use crate::{UdpError, UdpHeader};

/// Linux's `UDP_MAX_SEGMENTS`.
const MAX_SEGMENTS: usize = 128;
/// RFC 791 section 3.2.
const MIN_MTU: u32 = 68;

pub(crate) struct Sender {
    frame: Vec<u8>,
    /// A whole datagram, while it is cut into fragments.
    datagram: Vec<u8>,
    fragmented: u32,
    id: u16,
}

impl Sender {
    pub fn new() -> Self {
        Self {
            frame: Vec::with_capacity(MAX_HEADERS + 1500),
            datagram: Vec::new(),
            fragmented: 0,
            id: 0,
        }
    }

    pub fn send(
        &mut self,
        env: &mut Env<impl Ring>,
        header: &UdpHeader,
        data: &[IoSlice<'_>],
    ) -> Result<(), UdpError> {
        let flow = FlowKey::new(header.source, header.destination).ok_or(UdpError::Invalid)?;
        let len = data
            .iter()
            .fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
        if len > if flow.local.is_v4() { 65_507 } else { 65_527 } {
            return Err(UdpError::TooLarge);
        }
        let ip_room = (header.path.mtu.clamp(MIN_MTU, 65_535) - flow.ip_header_len()) as usize;
        let size = match usize::from(header.segment_size) {
            0 => len,
            size => size.min(len),
        };
        let mut template = Template::new(&flow, &header.path, UDP);
        if size + 8 > ip_room {
            return match (header.segment_size, header.dont_fragment) {
                (0, false) => self.send_fragments(env, &flow, &mut template, data, len, ip_room),
                (0, true) => Err(UdpError::TooLarge),
                _ => Err(UdpError::Invalid),
            };
        }
        if len > size * MAX_SEGMENTS {
            return Err(UdpError::Invalid);
        }
        let mut offset = 0;
        loop {
            let count = size.min(len - offset);
            self.id = self.id.wrapping_add(1);
            template.id = self.id;
            let (headers, offload) = template.udp(count as u32, header.discovers_mtu);
            self.frame.clear();
            self.frame.extend_from_slice(headers);
            slice_bytes(data, offset, count).for_each(|bytes| self.frame.extend_from_slice(bytes));
            match env.transmit(&TxFrame::new(&self.frame, &[], Some(offload))) {
                Ok(()) => {}
                Err(RingFull) if offset == 0 => return Err(UdpError::WouldBlock),
                // A retry would send the earlier datagrams twice.
                Err(RingFull) => env.counters.tx_dropped += 1,
            }
            offset += count;
            if offset == len {
                return Ok(());
            }
        }
    }

    #[cold]
    fn send_fragments(
        &mut self,
        env: &mut Env<impl Ring>,
        flow: &FlowKey,
        template: &mut Template,
        data: &[IoSlice<'_>],
        len: usize,
        ip_room: usize,
    ) -> Result<(), UdpError> {
        self.datagram.clear();
        self.datagram
            .extend_from_slice(template.udp_header(len as u32));
        data.iter()
            .for_each(|slice| self.datagram.extend_from_slice(slice));
        let sum = match checksum::of(&self.datagram) {
            0 => 0xffff,
            sum => sum,
        };
        self.datagram[6..8].copy_from_slice(&sum.to_be_bytes());

        // RFC 7739 section 5.3: a counter, offset by a secret for each pair of hosts.
        self.fragmented = self.fragmented.wrapping_add(1);
        let base = env
            .secret
            .sign(Purpose::Fragment, (flow.local, flow.remote));
        let id = self.fragmented.wrapping_add(base as u32);
        let size = (ip_room - if flow.local.is_v4() { 0 } else { 8 }) & !7;
        for (part, offset) in self.datagram.chunks(size).zip((0..).step_by(size)) {
            let more = offset + part.len() < self.datagram.len();
            self.frame.clear();
            template.fragment(
                Fragment {
                    id,
                    offset: offset as u16,
                    more,
                },
                part.len() as u32,
                &mut self.frame,
            );
            self.frame.extend_from_slice(part);
            // The retry has another identification, so the receiver gets the datagram once.
            env.transmit(&TxFrame::new(&self.frame, &[], None))
                .map_err(|RingFull| UdpError::WouldBlock)?;
        }
        Ok(())
    }
}

/// `len` bytes of `data` from `skip` on.
fn slice_bytes<'a>(
    data: &'a [IoSlice<'_>],
    mut skip: usize,
    mut len: usize,
) -> impl Iterator<Item = &'a [u8]> {
    data.iter().map(move |slice| {
        let rest = slice.get(skip..).unwrap_or_default();
        let part = &rest[..len.min(rest.len())];
        skip = skip.saturating_sub(slice.len());
        len -= part.len();
        part
    })
}
