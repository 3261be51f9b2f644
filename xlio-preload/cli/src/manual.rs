//! `xlio man` and `xlio completions`, both made from the command's own definition.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::CommandFactory;
use clap_mangen::Man;

const ENDING: &str = r".SH ENVIRONMENT
.TP
.B XLIO_INTERFACES
The interfaces to accelerate.
.TP
.B XLIO_CONFIG_FILE\fR, \fBXLIO_INLINE_CONFIG
Settings. \fBxlio config show\fR lists them all.
.TP
.B XLIO_TRACELEVEL
At \fBdetails\fR, the library logs each socket's path.
.TP
.B XLIO_CAPTURE
A pcapng file for the accelerated frames.
.TP
.B NO_COLOR
Turns colour off.
.SH FILES
/etc/libxlio.conf, /etc/libxlio_config.json
";

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics when it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Command::command(), "xlio", &mut script);
    Ok(stdout().write_all(&script)?)
}

/// One page, with a section for each subcommand.
pub fn page() -> Result<()> {
    let mut command = crate::Command::command().disable_help_subcommand(true);
    command.build();
    let (man, mut out) = (Man::new(command.clone()), stdout().lock());
    man.render_title(&mut out)?;
    man.render_name_section(&mut out)?;
    man.render_synopsis_section(&mut out)?;
    sections(&command, &mut out)?;
    let examples = command.get_after_help().map(ToString::to_string);
    let examples = examples.unwrap_or_default().replace('-', r"\-");
    let examples = examples.trim_start_matches("Examples:\n");
    Ok(write!(out, ".SH EXAMPLES\n.nf\n{examples}\n.fi\n{ENDING}")?)
}

fn sections(parent: &clap::Command, out: &mut impl Write) -> Result<()> {
    for command in parent.get_subcommands() {
        if command.has_subcommands() {
            sections(command, out)?;
            continue;
        }
        let (man, mut text) = (Man::new(command.clone()), Vec::new());
        man.render_synopsis_section(&mut text)?;
        man.render_description_section(&mut text)?;
        man.render_options_section(&mut text)?;
        let name = command.get_bin_name().unwrap_or_default();
        writeln!(out, ".SH \"{}\"", name.to_uppercase())?;
        for line in String::from_utf8(text)?.lines() {
            writeln!(
                out,
                "{}",
                if line.starts_with(".SH") { ".PP" } else { line }
            )?;
        }
    }
    Ok(())
}
