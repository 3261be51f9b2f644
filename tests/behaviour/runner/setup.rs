//! The paths that every case runs on.

use xlio_tests::Path;

use crate::catalogue::Case;

/// Where the two sides of a case run, and on what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup {
    pub name: &'static str,
    /// Both sides share a host, instead of having veth between them.
    pub loopback: bool,
    pub subject: Path,
    pub peer: Path,
    /// `XLIO_ADOPT_AFTER`. Unless it is 0, only `LATE` cases run.
    pub adopt_after: u32,
    /// `XLIO_WORKER_THREADS`.
    pub workers: u32,
}

/// A new path needs only a line here.
pub const ALL: &[Setup] = &[
    Setup::veth("packet-kernel", Path::Packet, Path::Kernel),
    Setup::veth("packet-packet", Path::Packet, Path::Packet),
    Setup::veth("xdp-kernel", Path::Xdp, Path::Kernel),
    Setup::veth("xdp-xdp", Path::Xdp, Path::Xdp),
    Setup::lo("lo", Path::Packet),
    Setup::lo("local", Path::Local),
    Setup::veth("late-packet", Path::Packet, Path::Packet).after(2),
    Setup::veth("late-xdp", Path::Xdp, Path::Kernel).after(3),
    Setup::lo("late-lo", Path::Packet).after(2),
    Setup::lo("late-local", Path::Local).after(2),
    Setup::veth("workers-1", Path::Xdp, Path::Kernel).workers(1),
    Setup::veth("workers-3", Path::Packet, Path::Packet).workers(3),
];

impl Setup {
    const fn veth(name: &'static str, subject: Path, peer: Path) -> Self {
        Self {
            name,
            loopback: false,
            subject,
            peer,
            adopt_after: 0,
            workers: 0,
        }
    }

    const fn lo(name: &'static str, path: Path) -> Self {
        Self {
            loopback: true,
            ..Self::veth(name, path, path)
        }
    }

    const fn after(self, adopt_after: u32) -> Self {
        Self {
            adopt_after,
            ..self
        }
    }

    const fn workers(self, workers: u32) -> Self {
        Self { workers, ..self }
    }

    /// The same hosts without the library.
    pub fn reference(self) -> Self {
        match self.loopback {
            true => Self::lo("kernel-lo", Path::Kernel),
            false => Self::veth("kernel", Path::Kernel, Path::Kernel),
        }
    }

    /// Whether the call at which a socket moves depends on how the two sides are scheduled.
    pub fn adoption_is_a_race(&self) -> bool {
        self.adopt_after != 0 || self.subject == Path::Local
    }

    pub fn suits(&self, case: &Case) -> bool {
        let needs_veth = ["VETH", "TWO_LINKS", "LOSSY"]
            .iter()
            .any(|name| case.is(name));
        let reaches_local = !case.is("UDP") && (self.adopt_after == 0 || !case.is("LEAVES_LOCAL"));
        !(self.loopback && needs_veth)
            && (self.subject != Path::Local || reaches_local)
            && (self.adopt_after == 0 || case.is("LATE"))
            && !(self.peer == Path::Xdp && case.is("CAPTURES"))
            && (matches!(self.subject, Path::Local | Path::Kernel) || !case.is("SAME_HOST"))
    }
}
