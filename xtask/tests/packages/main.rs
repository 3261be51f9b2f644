//! The project as others get it: installed, packaged, or as crates in a project of their own.

mod crates;
mod install;
mod outside;
mod settings;
