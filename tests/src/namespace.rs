//! A network namespace that takes its processes and files with it when this process ends.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{panic, thread};

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_change,
    move_mount, open_tree,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

const CGROUPS: &str = "/sys/fs/cgroup";

/// Waits for a line or the end of its input, which SIGKILL of this process also brings. It then
/// kills what runs in the namespace, daemons included, and removes the directory. It holds the
/// namespace as its standard output, so that the namespace's number cannot be reused meanwhile.
const REAPER: &str = r#"
trap '' INT TERM HUP
read -r _
ours=/proc/$$/fd/1
[ /proc/$$/ns/net -ef $ours ] && exit 1
rounds=0
while [ $((rounds += 1)) -le 500 ]; do
    found=
    for process in /proc/[0-9]*; do
        [ "$process/ns/net" -ef $ours ] && kill -KILL "${process#/proc/}" && found=1
    done
    [ "$found" ] || break
    sleep 0.01
done
rm -rf -- "$1"
"#;

#[derive(Debug)]
pub(crate) struct Namespace {
    handle: File,
    dir: PathBuf,
    reaper: Child,
}

/// Runs `job` on a thread of its own, since namespaces and affinity belong to a thread.
fn on_thread<T: Send>(job: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(job).join())
        .unwrap_or_else(|panic| panic::resume_unwind(panic))
}

impl Namespace {
    pub fn new() -> Result<Self> {
        let handle = on_thread(|| {
            // SAFETY: the descriptor table stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open("/proc/thread-self/ns/net")
        })
        .context(
            "cannot make a network namespace, which needs CAP_SYS_ADMIN or a user namespace",
        )?;
        let dir = tempfile::Builder::new().prefix("xlio-host-").tempdir()?;
        // Programs that drop their privileges still have to reach their files.
        fs::set_permissions(dir.path(), Permissions::from_mode(0o755))?;
        let reaper = Command::new("sh")
            .args(["-c", REAPER, "reaper"])
            .arg(dir.path())
            .stdin(Stdio::piped())
            .stdout(handle.try_clone()?)
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start sh")?;
        Ok(Self {
            handle,
            dir: dir.keep(),
            reaper,
        })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn enter<T: Send>(&self, job: impl FnOnce() -> T + Send) -> T {
        on_thread(|| {
            // The caller may have set some of its capabilities aside for a test.
            if let Ok(mut sets) = rustix::thread::capabilities(None) {
                sets.effective = sets.permitted;
                let _ = rustix::thread::set_capabilities(None, sets);
            }
            move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::Network))
                .expect("whoever made a namespace may enter it");
            job()
        })
    }
}

/// Gives the calling thread a private `/sys` that shows its own network namespace.
pub(crate) fn mount_sysfs() -> rustix::io::Result<()> {
    // SAFETY: the descriptor table stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    // As on a real host, programs find their cgroups there.
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let cgroups = open_tree(CWD, CGROUPS, flags | OpenTreeFlags::AT_RECURSIVE);
    mount("sysfs", "/sys", "sysfs", MountFlags::RDONLY, None)?;
    move_mount(
        cgroups?,
        "",
        CWD,
        CGROUPS,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // A forked child may hold the pipe open, so closing it is not enough.
        if let Some(mut input) = self.reaper.stdin.take() {
            let _ = input.write_all(b"\n");
        }
        let _ = self.reaper.wait();
    }
}
