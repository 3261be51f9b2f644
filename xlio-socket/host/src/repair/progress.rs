//! What the kernel did for a connection while its stack was stopped, and joining the two again.
//!
//! The stack wakes at any instruction and runs on for a moment, so both may have sent and received.
//! They agree on every byte, which makes the joint state the further of the two in each direction.

use std::io;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::net::RecvFlags;
use xlio_netstack::{TcpError, TcpSnapshot, TcpState};

use super::{NO_QUEUE, RECV_QUEUE, RepairWindow, SEND_QUEUE, select};
use crate::Shadow;
use crate::inject::{SYN, Segment};

/// A kernel socket that was restored with an empty receive queue, and that nobody has read since.
pub(crate) struct Progress {
    /// The sequence number of the first byte of `received`.
    recv_seq: u32,
    received: Vec<u8>,
    fin_received: bool,
    /// These two count a FIN.
    snd_una: u32,
    snd_nxt: u32,
    window: RepairWindow,
    timestamp: u32,
    is_closed: bool,
    error: Option<TcpError>,
}

impl Progress {
    /// Reads a socket that is filtered and in repair mode, in any state.
    pub(crate) fn read(shadow: Shadow<'_>) -> io::Result<Self> {
        // A segment that passed the filter's place before it was attached may still be on its way in.
        let mut progress = loop {
            let segments = shadow.tcp_info()?.segs_in;
            let progress = Self::read_once(shadow)?;
            if shadow.tcp_info()?.segs_in == segments {
                break progress;
            }
        };
        progress.error = match shadow.int(SOL_SOCKET, libc::SO_ERROR)? {
            0 => None,
            libc::EPIPE => Some(TcpError::BrokenPipe),
            _ => Some(TcpError::Reset),
        };
        Ok(progress)
    }

    fn read_once(shadow: Shadow<'_>) -> io::Result<Self> {
        select(shadow, RECV_QUEUE)?;
        let mut received = vec![0; shadow.queue_len(libc::FIONREAD)?];
        if !received.is_empty() {
            let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
            let (len, _) = rustix::net::recv(shadow, &mut received[..], flags)?;
            received.truncate(len);
        }
        let rcv_nxt: u32 = shadow.get(IPPROTO_TCP, libc::TCP_QUEUE_SEQ)?;
        // Connecting it again has cleared this count.
        let recv_seq = rcv_nxt.wrapping_sub(shadow.tcp_info()?.bytes_received as u32);
        select(shadow, SEND_QUEUE)?;
        let write_seq: u32 = shadow.get(IPPROTO_TCP, libc::TCP_QUEUE_SEQ)?;
        let progress = Self {
            recv_seq,
            fin_received: rcv_nxt.wrapping_sub(recv_seq) as usize == received.len() + 1,
            received,
            snd_una: write_seq.wrapping_sub(shadow.unacknowledged()? as u32),
            snd_nxt: write_seq.wrapping_sub(shadow.queue_len(libc::SIOCOUTQNSD)? as u32),
            window: shadow.get(IPPROTO_TCP, libc::TCP_REPAIR_WINDOW)?,
            timestamp: shadow.get(IPPROTO_TCP, libc::TCP_TIMESTAMP)?,
            is_closed: shadow.tcp_info()?.state == TcpState::Closed as u8,
            error: None,
        };
        select(shadow, NO_QUEUE)?;
        Ok(progress)
    }

    /// A SYN that ends the TIME-WAIT which the kernel may have entered, and in which it would refuse to
    /// connect again (RFC 1122 section 4.2.2.13). It needs a listener. A reset would be ignored under
    /// `tcp_rfc1337`.
    pub(crate) fn end_of_time_wait(&self) -> Option<Segment<'static>> {
        (self.is_closed && self.fin_received).then(|| Segment {
            seq: self.recv_seq.wrapping_add(self.received.len() as u32 + 2),
            flags: SYN,
            ..Segment::default()
        })
    }

    /// Adds it to the stack's own state. `None` if the two contradict each other.
    pub(crate) fn join(self, mut snapshot: TcpSnapshot) -> Option<TcpSnapshot> {
        use TcpState::*;
        if matches!(snapshot.state, Closed | TimeWait) {
            return Some(snapshot);
        }
        let is_shut_down = !matches!(snapshot.state, Established | CloseWait);
        self.join_received(&mut snapshot)?;
        let is_fin_acked = self.join_sent(&mut snapshot, is_shut_down)?;
        snapshot.state = match (is_shut_down, is_fin_acked, snapshot.fin_received) {
            _ if self.is_closed && (self.error.is_some() || !is_fin_acked) => Closed,
            (false, _, false) => Established,
            (false, _, true) => CloseWait,
            (true, false, false) => FinWait1,
            (true, false, true) => LastAck,
            (true, true, false) => FinWait2,
            (true, true, true) => TimeWait,
        };
        if snapshot.state == Closed {
            snapshot.error = self.error;
        }
        snapshot.timestamp = (snapshot.timestamp)
            .map(|ours| ours.wrapping_add(distance(ours, self.timestamp | 1) as u32));
        Some(snapshot)
    }

    fn join_received(&self, snapshot: &mut TcpSnapshot) -> Option<()> {
        if snapshot.fin_received {
            return Some(());
        }
        let end = (snapshot.recv_seq).wrapping_add(snapshot.recv_queue.len() as u32);
        let overlap = usize::try_from(end.wrapping_sub(self.recv_seq) as i32).ok()?;
        if let Some(rest) = self.received.get(overlap..) {
            snapshot.recv_queue.extend(rest);
            snapshot.fin_received = self.fin_received;
            snapshot.urgent.take_if(|_| !rest.is_empty());
            (snapshot.rcv_wup, snapshot.rcv_wnd) = (self.window.rcv_wup, self.window.rcv_wnd);
        }
        Some(())
    }

    /// Says whether our FIN has been acknowledged.
    fn join_sent(&self, snapshot: &mut TcpSnapshot, is_shut_down: bool) -> Option<bool> {
        let len = snapshot.send_queue.len();
        let acked = distance(snapshot.send_seq, self.snd_una);
        if acked > len + usize::from(is_shut_down) {
            return None;
        }
        // The kernel counts all that it was given as sent, but has sent nothing beyond the window.
        let edge = self.snd_una.wrapping_add(self.window.snd_wnd);
        let sent = distance(snapshot.send_seq, self.snd_nxt).min(distance(snapshot.send_seq, edge));
        snapshot.fin_sent |= is_shut_down && sent > len;
        let drained = acked.min(len);
        snapshot.sent = snapshot.sent.max(sent.min(len)) - drained;
        snapshot.send_queue.drain(..drained);
        snapshot.send_seq = snapshot.send_seq.wrapping_add(drained as u32);
        if snapshot.send_seq.wrapping_add((acked - drained) as u32) == self.snd_una {
            (snapshot.snd_wl1, snapshot.snd_wnd) = (self.window.snd_wl1, self.window.snd_wnd);
        }
        Some(acked > len || snapshot.state == TcpState::FinWait2)
    }
}

/// How far `to` lies beyond `from`, or 0.
fn distance(from: u32, to: u32) -> usize {
    (to.wrapping_sub(from) as i32).max(0) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEND: u32 = u32::MAX - 2;
    const RECV: u32 = u32::MAX - 1;

    /// It has sent 2 of its 6 bytes, and holds "abc" unread.
    fn stack(state: TcpState) -> TcpSnapshot {
        let address = "198.18.0.1:1".parse().unwrap();
        let mut snapshot = TcpSnapshot::new(address, address, SEND, RECV);
        (snapshot.send_queue, snapshot.sent) = (b"012345".to_vec(), 2);
        (snapshot.recv_queue, snapshot.state) = (b"abc".to_vec(), state);
        snapshot
    }

    /// It began to receive after "ab".
    fn kernel(received: &[u8], acked: u32, sent: u32) -> Progress {
        let mut window: RepairWindow = zerocopy::FromZeros::new_zeroed();
        window.snd_wnd = 1000;
        Progress {
            recv_seq: RECV.wrapping_add(2),
            received: received.to_vec(),
            fin_received: false,
            snd_una: SEND.wrapping_add(acked),
            snd_nxt: SEND.wrapping_add(sent),
            window,
            timestamp: 0,
            is_closed: false,
            error: None,
        }
    }

    #[test]
    fn each_direction_continues_from_whichever_got_further() {
        let joint = kernel(b"cde", 4, 5).join(stack(TcpState::Established));
        let joint = joint.unwrap();
        assert_eq!(
            (&joint.recv_queue[..], joint.recv_seq),
            (&b"abcde"[..], RECV)
        );
        assert_eq!((&joint.send_queue[..], joint.sent), (&b"45"[..], 1));
        assert_eq!(joint.send_seq, SEND.wrapping_add(4));

        let behind = kernel(b"", u32::MAX, 1).join(stack(TcpState::Established));
        assert_eq!(behind, Some(stack(TcpState::Established)));
    }

    #[test]
    fn ends_that_the_kernel_saw_are_kept() {
        let mut finished = kernel(b"c", 7, 7);
        (finished.fin_received, finished.is_closed) = (true, true);
        let joint = finished.join(stack(TcpState::FinWait1)).unwrap();
        assert_eq!((joint.state, joint.fin_sent), (TcpState::TimeWait, true));
        assert_eq!((joint.send_queue.len(), joint.recv_queue.len()), (0, 3));

        let mut reset = kernel(b"cd", 0, 6);
        (reset.is_closed, reset.error) = (true, Some(TcpError::Reset));
        let joint = reset.join(stack(TcpState::Established)).unwrap();
        assert_eq!(joint.state, TcpState::Closed);
        assert_eq!(joint.error, Some(TcpError::Reset));
        assert_eq!(joint.recv_queue, b"abcd");
    }

    #[test]
    fn a_gap_or_an_unwritten_byte_is_refused() {
        let open = || stack(TcpState::Established);
        assert_eq!(kernel(b"", 7, 7).join(open()), None);
        let mut ahead = kernel(b"e", 0, 0);
        ahead.recv_seq = RECV.wrapping_add(4);
        assert_eq!(ahead.join(open()), None);
    }
}
