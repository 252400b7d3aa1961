//! The `bundle` subcommand: one archive for a bug report.
//!
//! A report is most often made of a host on which something is down or hangs. So each source is read
//! by the subcommand itself, beside the others and with a deadline, and one that fails is only named.

mod agent;
mod archive;
mod host;
mod switch;

use std::fmt::{Display, Write};
use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;

use self::archive::Destination;
use super::Reply;
use super::client::{Client, Failure};
use super::settings::{self, SettingFilter};
use crate::config::{Listing, Secrets, mask_url, system_hostname};
use crate::display::OneLine;
use crate::{Args, Config, ConfigError, Program};

#[derive(Debug, clap::Args)]
pub(super) struct Bundle {
    /// The new file, a directory to put it in, or - for standard output
    #[arg(long, short, value_name = "PATH", default_value = ".")]
    output: PathBuf,
}

/// What has been gathered, and what could not be.
#[derive(Debug, Default)]
struct Contents {
    /// Each file's name and text.
    files: Vec<(String, String)>,
    missing: Vec<Missing>,
}

#[derive(Debug, Serialize)]
struct Missing {
    what: String,
    cause: String,
}

impl Bundle {
    /// `check` says what a daemon would refuse in a configuration.
    pub(super) async fn write<Q: clap::Subcommand + Serialize>(
        self,
        program: &Program,
        args: &Args,
        wants_json: bool,
        check: impl FnOnce(&Config) -> Result<(), ConfigError>,
    ) -> Result<Reply, Failure> {
        let now = jiff::Timestamp::now();
        let host = system_hostname().unwrap_or_default().replace('/', "_");
        let name = format!("{}-{host}-{}", program.name, now.strftime("%Y%m%dT%H%M%SZ"));
        let client = match Client::locate(program, args) {
            Err(several @ Failure::NotFound(super::discovery::NotFound::Several(_))) => {
                return Err(several);
            }
            client => client,
        };
        let destination = Destination::open(&self.output, &name, wants_json);
        let destination = destination.map_err(|error| Failure::Refused(error.to_string()))?;

        let (contents, secrets) = gather::<Q>(program, args, client, check).await;
        let Contents { files, mut missing } = contents;
        for Missing { cause, .. } in &mut missing {
            *cause = secrets.scrub(mask_url(cause));
        }
        let mut files: Vec<_> =
            files.into_iter().map(|(name, text)| (name, secrets.scrub(text))).collect();
        let mut gaps = String::new();
        for Missing { what, cause } in &missing {
            let _ = writeln!(gaps, "could not get {}: {}", OneLine(what), OneLine(cause));
        }
        files.push(("missing.txt".into(), gaps.clone()));
        files.sort_unstable();

        let path = destination.write(&name, now, &files);
        Ok(match path.map_err(|error| Failure::Refused(error.to_string()))? {
            Some(path) => {
                let names: Vec<_> = files.iter().map(|(name, _)| name).collect();
                let path = path.display().to_string();
                let text = format!("{gaps}wrote {} files to {path}\n", names.len());
                Reply::new(text, json!({"path": path, "files": names, "missing": missing}))
            }
            None => {
                eprint!("{gaps}");
                Reply::new("", json!(null))
            }
        })
    }
}

async fn gather<Q: clap::Subcommand + Serialize>(
    program: &Program,
    given: &Args,
    client: Result<Client, Failure>,
    check: impl FnOnce(&Config) -> Result<(), ConfigError>,
) -> (Contents, Secrets) {
    let args = match &client {
        _ if given.names_a_daemon() => Some(given.clone()),
        Ok(client) => client.args().await,
        Err(_) => None,
    };
    let args = args.unwrap_or_else(|| given.clone().or_usual(program));
    let mut contents = Contents::default();
    let read =
        contents.keep("the configuration files", settings::read_files(program, &args, check));
    let (config, from_files) = read.unzip();

    let ((answers, in_force), switch, host) = tokio::join!(
        agent::gather::<Q>(client),
        switch::gather(config.as_ref(), &args),
        host::gather(program, config.as_ref(), &args),
    );
    [answers, switch, host].into_iter().for_each(|part| contents.merge(part));

    let running = in_force.as_ref().map_or("unknown", |listing| &listing.version);
    let versions = format!("{} {}; running: {running}\n", program.name, env!("CARGO_PKG_VERSION"));
    contents.add("versions/agent.txt", Ok::<_, Failure>(versions));
    let is_running = in_force.is_some();
    if let Some(listing) = in_force.or(from_files) {
        contents.add_settings(listing, is_running);
    }
    (contents, config.map(|config| config.secrets()).unwrap_or_default())
}

impl Contents {
    /// Passes a value on, or notes why there is none.
    fn keep<T>(&mut self, what: &str, outcome: Result<T, impl Display>) -> Option<T> {
        let note = |cause: String| self.missing.push(Missing { what: what.into(), cause });
        outcome.map_err(|error| error.to_string()).map_err(note).ok()
    }

    fn add(&mut self, name: &str, text: Result<String, impl Display>) {
        if let Some(text) = self.keep(name, text) {
            self.files.push((name.into(), text));
        }
    }

    /// Adds an answer in both of its forms.
    fn add_reply(&mut self, name: &str, reply: Result<Reply, impl Display>) {
        if let Some(Reply { text, json, .. }) = self.keep(name, reply) {
            self.files.push((format!("{name}.txt"), text));
            self.files.push((format!("{name}.json"), format!("{json:#}\n")));
        }
    }

    fn add_settings(&mut self, listing: Listing, is_running: bool) {
        self.add_reply("config", SettingFilter::default().reply(listing, is_running));
    }

    fn merge(&mut self, other: Self) {
        self.files.extend(other.files);
        self.missing.extend(other.missing);
    }
}
