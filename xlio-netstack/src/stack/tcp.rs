//! [`TcpStack`]: finds the connection, and passes the call on.

use std::io::{IoSlice, IoSliceMut};

use xlio_ring::{Buf, Ring, Span};

use super::NetStack;
use crate::env::Env;
use crate::store::Key;
use crate::tcp::{Connection, Owner, Table};
use crate::wire::FlowKey;
use crate::{
    Instant, OpenError, Path, Readiness, RecvMode, TcpError, TcpId, TcpInfo, TcpOptions,
    TcpSnapshot, TcpStack,
};

/// The connection, unless the caller has released it.
#[inline(always)]
pub(super) fn held_mut(table: &mut Table, key: Key) -> Option<&mut Connection> {
    let connection = table.slab.get_mut(key)?;
    if !matches!(connection.owner, Owner::Caller) {
        std::hint::cold_path();
        return None;
    }
    Some(connection)
}

impl<R: Ring> NetStack<R> {
    #[inline]
    pub(super) fn held(&self, id: TcpId) -> Option<&Connection> {
        self.connections
            .slab
            .get(id.0)
            .filter(|connection| connection.owner == Owner::Caller)
    }

    #[inline(always)]
    pub(super) fn enter(
        &mut self,
        now: Instant,
        id: TcpId,
    ) -> Result<(&mut Connection, &mut Env<R>), TcpError> {
        self.env.advance(now);
        Ok((
            held_mut(&mut self.connections, id.0).ok_or(TcpError::NotConnected)?,
            &mut self.env,
        ))
    }
}

impl<R: Ring> TcpStack for NetStack<R> {
    fn tcp_import(
        &mut self,
        now: Instant,
        snapshot: &TcpSnapshot,
        path: Path,
        options: &TcpOptions,
        token: u64,
    ) -> Result<TcpId, OpenError> {
        self.env.advance(now);
        let flow = FlowKey::new(snapshot.local, snapshot.remote).ok_or(OpenError::Invalid)?;
        let connection = self
            .connections
            .insert(&mut self.env, flow, &path, options)?;
        connection.token = token;
        let key = connection.key;
        connection
            .import(&mut self.env, snapshot)
            .inspect_err(|_| self.connections.remove(&mut self.env, key))?;
        Ok(TcpId(key))
    }

    fn tcp_export(&self, now: Instant, id: TcpId) -> Option<TcpSnapshot> {
        self.held(id)?
            .export(&self.env, self.env.now.max(now.as_nanos()))
    }

    #[inline(always)]
    fn tcp_send(
        &mut self,
        now: Instant,
        id: TcpId,
        data: &[IoSlice<'_>],
        more: bool,
    ) -> Result<usize, TcpError> {
        self.connections.prefetch_for_send(&self.env, id.0.index);
        let (connection, env) = self.enter(now, id)?;
        connection.send(env, data, more)
    }

    #[inline(always)]
    fn tcp_recv(
        &mut self,
        now: Instant,
        id: TcpId,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Result<usize, TcpError> {
        let (connection, env) = self.enter(now, id)?;
        connection.recv(env, into, mode)
    }

    fn tcp_send_span(
        &mut self,
        now: Instant,
        id: TcpId,
        data: Span,
        more: bool,
    ) -> Result<usize, TcpError> {
        let (connection, env) = self.enter(now, id)?;
        connection.send_span(env, data, more)
    }

    fn tcp_recv_buf(&mut self, now: Instant, id: TcpId) -> Result<Option<Buf>, TcpError> {
        let (connection, env) = self.enter(now, id)?;
        connection.recv_buf(env)
    }

    #[inline]
    fn tcp_readiness(&self, id: TcpId) -> Readiness {
        self.held(id).map_or(
            Readiness::HANG_UP | Readiness::FINISHED,
            Connection::readiness,
        )
    }

    // Inlined, so that a caller pays only for the fields that it reads.
    #[inline(always)]
    fn tcp_info(&self, now: Instant, id: TcpId) -> Option<TcpInfo> {
        Some(
            self.held(id)?
                .info(&self.env, self.env.now.max(now.as_nanos())),
        )
    }
}
