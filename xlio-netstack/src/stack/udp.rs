//! [`UdpStack`].

use std::io::{IoSlice, IoSliceMut};

use xlio_ring::Ring;

use super::{NetStack, RING_RETRY};
use crate::{Datagram, Instant, RecvMode, UdpError, UdpHeader, UdpId, UdpStack};

impl<R: Ring> UdpStack for NetStack<R> {
    fn udp_open(&mut self, buffer: u32, token: u64) -> UdpId {
        UdpId(self.receivers.open(buffer, token))
    }

    fn udp_send(
        &mut self,
        now: Instant,
        header: &UdpHeader,
        data: &[IoSlice<'_>],
    ) -> Result<(), UdpError> {
        self.env.advance(now);
        let result = self.sender.send(&mut self.env, header, data);
        if result == Err(UdpError::WouldBlock) {
            self.udp_retry_at = self.udp_retry_at.min(self.env.now + RING_RETRY);
        }
        result
    }

    fn udp_recv(
        &mut self,
        id: UdpId,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Option<Datagram> {
        self.receivers.recv(&mut self.env, id.0, into, mode)
    }

    fn udp_recv_coalesced(
        &mut self,
        id: UdpId,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Option<Datagram> {
        self.receivers
            .recv_coalesced(&mut self.env, id.0, into, mode)
    }

    fn udp_requeue(&mut self, id: UdpId, datagram: &Datagram, payload: &[u8]) {
        self.receivers
            .requeue(&mut self.env, id.0, datagram, payload);
    }

    fn udp_pending(&self, id: UdpId) -> Option<usize> {
        self.receivers.pending(id.0)
    }
}
