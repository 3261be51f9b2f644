//! Domains: making, finding and collecting flows.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags};
use serde::Deserialize;
use uuid::Uuid;

use crate::directory::{Temporary, remove};
use crate::error::{Doing, Error, Result, invalid, require};
use crate::{Definition, Flow, Layout, Reader, Writer, WriterOptions, text};

const SUFFIX: &str = ".mxl-flow";

/// A directory of flows, normally on tmpfs.
#[derive(Clone, Debug)]
pub struct Domain {
    path: PathBuf,
    history: u64,
}

/// The exclusive lock on a flow that no writer has open.
fn lock_if_idle(directory: &Path) -> Result<Option<File>> {
    let path = directory.join("data");
    let data = File::open(&path).doing("open", &path)?;
    match data.try_lock() {
        Ok(()) => Ok(Some(data)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).doing("lock", &path),
    }
}

impl Domain {
    /// Opens a directory that exists, and reads its `options.json` if it has one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        #[derive(Default, Deserialize)]
        struct Options {
            #[serde(rename = "urn:x-mxl:option:history_duration/v1.0")]
            history: Option<f64>,
        }
        let path = fs::canonicalize(&path).doing("open the domain", path.as_ref())?;
        require!(
            path.is_dir(),
            "the domain {} is not a directory",
            path.display()
        );
        let options = match path.join("options.json") {
            file if file.exists() => {
                text::load(&file, |json| text::json("set of domain options", json))?
            }
            _ => Options::default(),
        };
        Ok(Self {
            path,
            history: options
                .history
                .map_or(200_000_000, |nanoseconds| nanoseconds as u64),
        })
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn directory(&self, id: Uuid) -> PathBuf {
        self.path.join(format!("{id}{SUFFIX}"))
    }

    /// The ids of its flows, in order.
    pub fn flows(&self) -> Result<Vec<Uuid>> {
        let entries = fs::read_dir(&self.path)
            .doing("list", &self.path)?
            .flatten();
        let mut ids: Vec<Uuid> = entries
            .filter_map(|entry| {
                entry
                    .file_name()
                    .to_str()?
                    .strip_suffix(SUFFIX)?
                    .parse()
                    .ok()
            })
            .collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// Whether a writer has the flow open.
    pub fn is_active(&self, id: Uuid) -> Result<bool> {
        Ok(lock_if_idle(&self.directory(id))?.is_none())
    }

    /// Removes the flows that no writer has open, and gives their ids.
    pub fn collect_garbage(&self) -> Result<Vec<Uuid>> {
        let mut removed = Vec::new();
        for id in self.flows()? {
            if let Ok(Some(_lock)) = lock_if_idle(&self.directory(id)) {
                remove(&self.directory(id))?;
                removed.push(id);
            }
        }
        Ok(removed)
    }

    /// Opens a flow for reading.
    pub fn reader(&self, id: Uuid) -> Result<Reader> {
        self.flow(id, false).map(Reader::new)
    }

    /// Opens a flow, and takes no lock.
    pub(crate) fn flow(&self, id: Uuid, writable: bool) -> Result<Flow> {
        let directory = self.directory(id);
        match Flow::open(&directory, writable) {
            Err(_) if !directory.exists() => Err(Error::NoFlow(format!(
                "{} has no flow {id}",
                self.path.display()
            ))),
            opened => opened,
        }
    }

    /// Makes a flow, or joins the one that exists. One that has no writer is replaced if it is
    /// damaged or differs in anything; one that has must agree in format and rate, and keeps its
    /// options. The last writer to go removes the flow.
    pub fn writer(&self, definition: &Definition, options: WriterOptions) -> Result<Writer> {
        let layout = Layout::plan(definition, options, self.history)?;
        let directory = self.directory(definition.id());
        // Each retry follows another process's creation, removal or look at the lock.
        for _ in 0..100 {
            let flow = match directory.exists() {
                true => self.join(&directory, definition, layout)?,
                false => create(&directory, definition, layout)?,
            };
            match flow {
                Some(flow) => return Ok(Writer::new(flow)),
                None => std::thread::sleep(Duration::from_millis(5)),
            }
        }
        Err(invalid(format!(
            "{} stays locked by another process",
            directory.display()
        )))
    }

    /// `None` if the flow has gone, by our hand or another's.
    fn join(&self, directory: &Path, wanted: &Definition, layout: Layout) -> Result<Option<Flow>> {
        let opened = Flow::open(directory, true);
        let is_same =
            |flow: &Flow| flow.definition().json() == wanted.json() && flow.layout() == layout;
        if !opened.as_ref().is_ok_and(is_same)
            && let Ok(Some(_lock)) = lock_if_idle(directory)
        {
            return remove(directory).map(|()| None);
        }
        let flow = match opened {
            Err(_) if !directory.exists() => return Ok(None),
            opened => opened?,
        };
        let found = flow.definition();
        require!(
            (found.format(), found.rate()) == (wanted.format(), wanted.rate()),
            "the flow {} is being written as {} at {}",
            found.id(),
            found.format(),
            found.rate()
        );
        Ok((flow.data.file.try_lock_shared().is_ok() && flow.is_current()).then_some(flow))
    }
}

/// `None` if another process was first.
fn create(directory: &Path, definition: &Definition, layout: Layout) -> Result<Option<Flow>> {
    let temporary = Temporary::beside(directory);
    fs::create_dir(&temporary.0)
        .and_then(|()| fs::set_permissions(&temporary.0, fs::Permissions::from_mode(0o755)))
        .doing("create", directory)?;
    layout
        .create(&temporary.0, definition)
        .map_err(|error| match error {
            Error::System { source, .. } => {
                let megabytes = layout.media_size().div_ceil(1_000_000);
                Error::System {
                    action: format!("create {}, which needs {megabytes} MB", directory.display()),
                    source,
                }
            }
            other => other,
        })?;
    let mut flow = Flow::open(&temporary.0, true)?;
    flow.data.file.lock_shared().doing("lock", directory)?;
    match rustix::fs::renameat_with(CWD, &temporary.0, CWD, directory, RenameFlags::NOREPLACE) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
        renamed => renamed.doing("publish", directory)?,
    }
    for file in flow.media.iter_mut().chain([&mut flow.data]) {
        file.path = directory.join(file.path.strip_prefix(&temporary.0).unwrap_or(&file.path));
    }
    flow.directory = directory.into();
    Ok(Some(flow))
}
