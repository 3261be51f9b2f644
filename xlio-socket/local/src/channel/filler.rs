//! Turning a stopped writer's death into a reset, for a reader that has left the library.
//!
//! A socket that is passed on or inherited gets the rest of the ring only when its writer resends that.
//! If the writer is killed first, its kernel sends a FIN, and the stream would seem whole. But a socket
//! that is closed with unread data sends a reset (RFC 2525 section 2.17). So the reader makes sure
//! that the writer has some: the program's own bytes, or else one *filler* byte, which lies where the
//! reader's ring began. The writer reads nothing from there on until it has resent.

use std::io::IoSliceMut;

use rustix::io::ioctl_fionread;
use xlio_host::Shadow;
use xlio_netstack::RecvMode;

use super::{CallError, Channel, Sending, kernel};

impl Channel {
    /// Reader. False if it can send nothing more, as after `shutdown`.
    pub(super) fn leave_filler(&self, shadow: Shadow<'_>) -> bool {
        let Some(before_ring) = self.kernel_written else {
            return false;
        };
        if kernel::has_written_beyond(shadow, self.accepted, before_ring) {
            return true;
        }
        if !kernel::is_established(shadow) {
            return false;
        }
        !self.reader.cursors().set_filler() || kernel::send_all(shadow, &[0])
    }

    /// Reads what came before the peer's ring, of which `read` bytes have been taken.
    #[cold]
    pub(super) fn recv_from_kernel(
        &self,
        shadow: Shadow<'_>,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
        read: u64,
    ) -> Result<usize, CallError> {
        let may_resend = self.writer.written() > 0 && self.sending != Sending::FellBack;
        if !may_resend && !self.retirement.expects_filler {
            return kernel::recv(shadow, into, mode).map_err(CallError::Failed);
        }
        // We may be stopped at any point. What has arrived while the peer names no limit is below it.
        let (mut first, peek) = ([0], RecvMode::Peek);
        let has_bytes = kernel::recv(shadow, &mut [IoSliceMut::new(&mut first)], peek);
        if has_bytes.map_err(CallError::Failed)? == 0 {
            return Ok(0);
        }
        let arrived = ioctl_fionread(shadow).unwrap_or(1).max(1);
        let limit = self.reader.cursors().switch();
        match limit.map_or(arrived, |limit| limit.saturating_sub(read)) {
            // The peer has left since we looked, or has written past the library.
            0 => Err(CallError::Over),
            most => {
                kernel::recv_at_most(shadow, into, mode, most as usize).map_err(CallError::Failed)
            }
        }
    }
}
