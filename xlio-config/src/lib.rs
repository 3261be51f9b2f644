//! Typed, layered settings for XLIO.
//!
//! [`load`] reads the process's configuration. Later layers win: default, profile, file, per-key
//! variable, `XLIO_INLINE_CONFIG`. The fields of [`Settings`] mirror the dotted keys.
//!
//! ```
//! let loaded = xlio_config::load_from([("XLIO_INLINE_CONFIG", "wmem=2 MiB; quickack=on")])?;
//! assert_eq!(loaded.settings.network.protocols.tcp.wmem, 2 << 20);
//! assert_eq!(loaded.origin("network.protocols.tcp.wmem"), Some("XLIO_INLINE_CONFIG"));
//! # Ok::<(), xlio_config::Error>(())
//! ```
//!
//! Each key is declared once, in [`settings`], with its type, default, variable and limits. Each
//! source becomes a layer of text values that remember their origin. The `config` crate merges
//! the layers, and one parser for each type reads the result.
#![deny(unsafe_code)]

#[macro_use]
mod macros;

mod cpus;
mod error;
mod file;
mod inline;
mod interfaces;
mod key;
mod layer;
mod load;
mod profile;
#[cfg(feature = "schema")]
mod property;
#[cfg(feature = "schema")]
mod reference;
mod rules;
#[cfg(feature = "schema")]
mod schema;
pub mod settings;
mod spec;
mod value;
mod variables;

pub use cpus::CpuList;
pub use error::Error;
pub use inline::merge_inline;
pub use interfaces::{Backend, Interface};
pub use key::Key;
pub use load::{Loaded, load, load_file, load_from};
#[cfg(feature = "schema")]
pub use reference::reference;
pub use rules::{Role, RuleGroup, Rules};
#[cfg(feature = "schema")]
pub use schema::schema;
pub use settings::{CongestionControl, LogLevel, Settings, keys};

/// The variable in which `xlio run` gives the library the id of the process that it starts.
pub const LAUNCHED_VARIABLE: &str = "_XLIO_RUN";

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
