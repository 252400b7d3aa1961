//! Progress, on the terminal and in a file beside the daemons' logs.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::clock::Moment;

pub(crate) struct Journal(File);

impl Journal {
    pub(crate) fn create(folder: &Path) -> Self {
        let mut file = File::create(folder.join("soak.log")).expect("creating the journal");
        let command: Vec<_> = std::env::args().collect();
        writeln!(file, "{}", command.join(" ")).expect("writing the journal");
        Self(file)
    }

    pub(crate) fn note(&self, text: impl Display) {
        let line = format!("{} {text}\n", Moment::now());
        print!("{line}");
        (&self.0).write_all(line.as_bytes()).expect("writing the journal");
    }
}
