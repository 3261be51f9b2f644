//! The end that comes second. It connects to the peer's name, where anyone may be listening, and tells that
//! listener nothing until the peer's [flag](crate::flag) has gone from lowered to [`Step::Accepted`].
//!
//! The peer takes that step only while it has the name, and only if it had it before our flag was raised. So
//! it had the name when we connected.

use rustix::net;
use xlio_host::Shadow;
use xlio_shm::{PeerSocket, unix};

use crate::Obstacle;
use crate::flag::{Flag, Form, Step};
use crate::identity::Ends;
use crate::link::{Sockets, private};
use crate::watch::Watch;

pub(crate) struct Call {
    pub(crate) flag: Flag,
    sockets: Sockets,
    /// Which of the peer's two names was called.
    form: Form,
    watch: Watch,
}

/// The name of the peer's that this end is to call, if somebody listens there. That leaves an empty connection with it.
///
/// An end without netlink needs its peer's flag as a timer, which only its name can tell. So it is always called
/// by an end that has netlink. Among equals, this end calls if it `goes_first`.
pub(crate) fn find_listener(ends: &Ends, goes_first: bool) -> Result<Option<Form>, Obstacle> {
    let socket = unix::socket()?;
    for form in [Form::Options, Form::Timer] {
        let is_ours_to_call = match form == ends.form {
            true => goes_first,
            false => form == Form::Timer,
        };
        if is_ours_to_call && net::connect(&socket, &ends.peers_name(form)?).is_ok() {
            // The listener may have sent descriptors already.
            drop(PeerSocket::new(socket));
            return Ok(Some(form));
        }
    }
    Ok(None)
}

impl Call {
    pub(crate) fn begin(shadow: Shadow<'_>, ends: Ends, form: Form) -> Result<Self, Obstacle> {
        let flag = Flag::raised(shadow, Step::Busy, form)?;
        let connect = || {
            let socket = private(unix::socket()?)?;
            net::connect(&socket, &ends.peers_name(form)?).map_err(|_| Obstacle::PeerAbsent)?;
            // The listener counts only connections that have a message.
            unix::send(&socket, 0, &[]).map_err(|_| Obstacle::PeerAbsent)?;
            Ok::<_, Obstacle>(socket)
        };
        let (control, doorbell) = (connect()?, connect()?);
        Ok(Self {
            flag,
            sockets: Sockets { control, doorbell },
            form,
            watch: Watch::new(ends),
        })
    }

    /// Whether the listener has proved to be the peer. An error ends the call.
    pub(crate) fn advance(&mut self, shadow: Shadow<'_>) -> Result<bool, Obstacle> {
        if !self.watch.has_seen_lowered() && self.watch.sees_lowered(shadow) {
            self.flag.show(shadow, Step::Called(self.form))?;
            return Ok(false);
        }
        // The listener speaks once its flag is raised, and a look may cost milliseconds.
        let has_spoken = unix::is_readable(&self.sockets.control);
        if has_spoken && self.watch.sees(shadow, Step::Accepted(self.form)) {
            return Ok(true);
        }
        // A timer does not show at every look.
        let is_in_vain = has_spoken
            && (self.watch.ends.form == Form::Options || unix::has_ended(&self.sockets.control));
        match is_in_vain || self.watch.has_expired() {
            true => Err(Obstacle::PeerAbsent),
            false => Ok(false),
        }
    }

    /// Lowers the flag.
    pub(crate) fn into_sockets(self) -> Sockets {
        self.sockets
    }
}
