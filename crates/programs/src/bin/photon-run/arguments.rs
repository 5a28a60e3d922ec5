//! The command line.

use std::ffi::OsString;

/// What follows a complaint about the command line.
pub const USAGE_HINT: &str = "Usage: photon-run -n N program [argument...]   (--help says more)";

/// What `--help` prints.
pub const HELP: &str = include_str!("help.txt");

/// What the user wants.
pub enum Request {
    /// To read [`HELP`].
    Help,
    /// To know the version.
    Version,
    /// To run a job.
    Run(Job),
}

/// What to run.
pub struct Job {
    /// The number of ranks.
    pub size: u32,
    /// The program's path, or a name to look for in `PATH`.
    pub program: OsString,
    /// Its arguments.
    pub arguments: Vec<OsString>,
}

/// Reads the words after the command's name. All from the program's name on belong to the program.
pub fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Request, String> {
    let mut size = None;
    let program = loop {
        let Some(word) = words.next() else { break None };
        match &*word.to_string_lossy() {
            "-h" | "--help" => return Ok(Request::Help),
            "-V" | "--version" => return Ok(Request::Version),
            "--" => break words.next(),
            "-n" | "-np" => {
                let count = words.next().ok_or("-n needs the number of ranks")?;
                size = Some(parse_size(&count.to_string_lossy())?);
            }
            option if option.starts_with('-') => match option.strip_prefix("-n") {
                Some(count) => size = Some(parse_size(count)?),
                None => return Err(format!("unknown option {option}")),
            },
            _ => break Some(word),
        }
    };
    Ok(Request::Run(Job {
        program: program.ok_or("no program was named")?,
        size: size.ok_or("give the number of ranks with -n, before the program")?,
        arguments: words.collect(),
    }))
}

fn parse_size(count: &str) -> Result<u32, String> {
    match count.parse::<i32>() {
        Ok(size @ 1..) => Ok(size.cast_unsigned()),
        _ => Err(format!("-n needs a number of ranks from 1 to {}, not {count:?}", i32::MAX)),
    }
}
