//! A file of /proc that is polled.

use std::fs::File;
use std::io;

use crate::PrivateFd;

/// Files of /proc give a page at a time.
const PAGE: usize = 4096;

/// It stays open, since opening it for each poll would briefly take the program's lowest free descriptor.
pub(super) struct ProcFile {
    path: String,
    file: Option<PrivateFd>,
}

impl ProcFile {
    pub fn new(path: String) -> Self {
        Self { path, file: None }
    }

    pub fn read(&mut self) -> io::Result<String> {
        let file = match &mut self.file {
            Some(file) => file,
            empty => {
                // Even a failing `open` reserves a descriptor for a moment.
                rustix::fs::access(&self.path, rustix::fs::Access::READ_OK)?;
                empty.insert(PrivateFd::copy_of(File::open(&self.path)?)?)
            }
        };
        let mut bytes = Vec::new();
        loop {
            bytes.reserve(PAGE);
            let offset = bytes.len() as u64;
            if rustix::io::pread(&*file, rustix::buffer::spare_capacity(&mut bytes), offset)? == 0 {
                break;
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}
