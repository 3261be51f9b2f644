//! Mistakes in the configuration, and hints for correcting them.

use std::fmt;

/// A mistake in the configuration. It displays as one line: where it is, and what is allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    origin: String,
    message: String,
}

impl Error {
    /// The status with which a misconfigured program exits, as upstream's does.
    pub const EXIT_STATUS: i32 = 255;

    pub(crate) fn new(origin: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            origin: origin.into(),
            message: message.into(),
        }
    }

    /// Where the mistake is: `FILE:LINE`, a file or a variable.
    pub fn origin(&self) -> &str {
        &self.origin
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.origin, self.message)
    }
}

impl std::error::Error for Error {}

/// No key is this long, and the cap bounds both messages and edit distances.
const MAX_QUOTED: usize = 120;

fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_QUOTED)]
}

/// The user's text, escaped and cut short so that a message stays one line.
pub(crate) fn quoted(text: &str) -> String {
    let shown = clipped(text);
    format!(
        "{shown:?}{}",
        if shown.len() < text.len() { "..." } else { "" }
    )
}

/// The candidate closest to `word`. Last segments count twice, so a misplaced key is found too.
pub(crate) fn nearest<'a>(word: &str, candidates: impl Iterator<Item = &'a str>) -> &'a str {
    fn leaf(key: &str) -> &str {
        key.rsplit('.').next().unwrap_or(key)
    }
    let word = clipped(word);
    let distance = |candidate: &&str| {
        let leaves = strsim::osa_distance(leaf(word), leaf(candidate));
        let whole = if word.contains('.') {
            strsim::osa_distance(word, candidate)
        } else {
            0
        };
        4 * leaves + whole
    };
    candidates.min_by_key(distance).unwrap_or_default()
}
