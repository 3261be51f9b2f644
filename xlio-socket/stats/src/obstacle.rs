//! What keeps all of a process's sockets on the kernel, or all that would use an interface.
//!
//! Such a process may have no board, and may be about to lose the right to write one. So the text is
//! the name of an empty memory file that it maps: that takes no descriptor, outlives `fork`, and shows
//! in `/proc/PID/maps`.

use std::io;

use rustix::fs::{MemfdFlags, memfd_create};
use xlio_shm::Mapping;

/// The longest name that memfd_create(2) takes.
const MAX_NAME: usize = 249;

/// Which sockets something keeps on the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// All of them.
    ForAll,
    /// All but same-host connections.
    ForInterfaces,
}

impl Obstacle {
    fn prefix(self) -> &'static str {
        match self {
            Self::ForAll => "xlio-off: ",
            Self::ForInterfaces => "xlio-rings-off: ",
        }
    }

    /// Gives the reason, for the life of this program.
    pub fn publish(self, reason: &str) -> io::Result<()> {
        let name = [self.prefix(), reason].concat();
        let file = memfd_create(
            &name[..name.floor_char_boundary(MAX_NAME)],
            MemfdFlags::CLOEXEC,
        )?;
        Mapping::at(file, 0, 1).map(std::mem::forget)
    }

    /// The reason that a process has given, in the text of its `/proc/PID/maps`.
    pub fn find(self, maps: &str) -> Option<String> {
        maps.lines().find_map(|line| {
            let name = line.split_once(" /memfd:")?.1.strip_suffix(" (deleted)")?;
            Some(
                name.strip_prefix(self.prefix())?
                    .replace(char::is_control, " "),
            )
        })
    }
}

#[test]
fn another_reader_finds_the_reason() -> io::Result<()> {
    Obstacle::ForInterfaces.publish("bpf(2) is fatal; see /usr/share")?;
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    assert_eq!(Obstacle::ForAll.find(&maps), None);
    let found = Obstacle::ForInterfaces.find(&maps);
    assert_eq!(found.as_deref(), Some("bpf(2) is fatal; see /usr/share"));
    Ok(())
}
