//! [`UdpStack`].

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;

use xlio_ring::Ring;

use super::{NetStack, RING_RETRY};
use crate::wire::FlowKey;
use crate::{Datagram, Instant, OpenError, RecvMode, UdpError, UdpHeader, UdpId, UdpStack};

impl<R: Ring> UdpStack for NetStack<R> {
    fn udp_open(&mut self, buffer: u32, token: u64) -> UdpId {
        UdpId(self.receivers.open(buffer, token))
    }

    fn udp_bind(
        &mut self,
        id: UdpId,
        local: SocketAddr,
        remote: Option<SocketAddr>,
    ) -> Result<(), OpenError> {
        self.receivers.bind(
            &self.env,
            id.0,
            FlowKey::bound(local, remote).ok_or(OpenError::Invalid)?,
        )
    }

    fn udp_unbind(&mut self, id: UdpId, local: SocketAddr, remote: Option<SocketAddr>) {
        if let Some(flow) = FlowKey::bound(local, remote) {
            self.receivers.unbind(&self.env, id.0, flow);
        }
    }

    fn udp_set_buffer(&mut self, id: UdpId, buffer: u32) {
        self.receivers.set_limit(id.0, buffer);
    }

    fn udp_remove(&mut self, id: UdpId) {
        self.receivers.remove(&mut self.env, id.0);
        self.forget_stale_events();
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
        self.receivers.recv_train(&mut self.env, id.0, into, mode)
    }

    fn udp_pending(&self, id: UdpId) -> Option<usize> {
        self.receivers.pending(id.0)
    }
}
