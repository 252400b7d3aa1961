//! One log record, and its text and JSON forms.

use std::fmt;
use std::str::FromStr;

use jiff::Zoned;
use jiff::fmt::strtime;
use serde_json::{Map, Value, json};
use tracing::Level;
use tracing::field::{Field, Visit};

use crate::display::{Causes, OneLine};

/// The fields of an event or a span.
#[derive(Default)]
pub(super) struct Fields {
    pub(super) message: String,
    pub(super) named: Vec<(&'static str, String)>,
    /// What the message says, as data for the JSON form.
    pub(super) data: Map<String, Value>,
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_error(&mut self, field: &Field, value: &(dyn std::error::Error + 'static)) {
        self.record_str(field, &Causes(value).to_string());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => value.clone_into(&mut self.message),
            name => self.named.push((name, value.to_owned())),
        }
    }
}

pub(super) struct Record<'a> {
    pub(super) time: Zoned,
    pub(super) level: Level,
    pub(super) target: &'a str,
    pub(super) fields: Fields,
}

impl Record<'_> {
    /// The level's name and number in Python, and its syslog severity.
    pub(super) fn severity(&self) -> (&'static str, u8, u8) {
        match self.level {
            Level::ERROR => ("ERROR", 40, 3),
            Level::WARN => ("WARNING", 30, 4),
            Level::INFO => ("INFO", 20, 6),
            _ => ("DEBUG", 10, 7),
        }
    }

    pub(super) fn text(&self, format: &LineFormat, date: &DateFormat) -> String {
        let mut line = String::new();
        for piece in &format.0 {
            line += &match piece {
                Piece::Text(text) => text.clone(),
                Piece::Attribute { name, flags } => pad(&self.attribute(name, date), flags),
            };
        }
        line
    }

    pub(super) fn json(&self, date: &DateFormat, hostname: &str) -> String {
        let (levelname, levelno, _) = self.severity();
        let named = self.fields.named.iter();
        let mut extra = self.fields.data.clone();
        extra.extend(named.map(|(k, v)| ((*k).to_owned(), Value::from(&**v))));
        let object = json!({
            "message": self.fields.message,
            "asctime": self.attribute("asctime", date),
            "created": self.time.timestamp().as_microsecond() as f64 / 1e6,
            "msecs": self.time.millisecond(),
            "name": self.attribute("name", date),
            "levelname": levelname,
            "levelno": levelno,
            "process": std::process::id(),
            "hostname": hostname,
            "context": {},
            "extra": extra,
        });
        object.to_string()
    }

    /// An attribute of Python's log records. Those that mean nothing here are empty.
    fn attribute(&self, name: &str, date: &DateFormat) -> String {
        match name {
            "asctime" => strtime::format(&date.0, &self.time).unwrap_or_default(),
            "msecs" => self.time.millisecond().to_string(),
            "process" => std::process::id().to_string(),
            "levelname" => self.severity().0.to_owned(),
            "name" => self.target.replace("::", "."),
            "message" => {
                let named = self.fields.named.iter();
                let named = named.map(|(name, value)| format!(" {name}={}", OneLine(value)));
                format!("{}{}", OneLine(&self.fields.message), named.collect::<String>())
            }
            _ => String::new(),
        }
    }
}

/// Applies printf's `-`, `0` and width.
fn pad(text: &str, flags: &str) -> String {
    let width = usize::from(flags.trim_start_matches('-').parse::<u8>().unwrap_or(0));
    match flags.as_bytes().first() {
        Some(b'-') => format!("{text:<width$}"),
        Some(b'0') => format!("{text:0>width$}"),
        _ => format!("{text:>width$}"),
    }
}

/// A Python logging format, such as `%(levelname)-8s %(message)s`.
#[derive(Debug, Clone)]
pub(crate) struct LineFormat(Vec<Piece>);

#[derive(Debug, Clone)]
enum Piece {
    Text(String),
    Attribute { name: String, flags: String },
}

impl FromStr for LineFormat {
    type Err = &'static str;

    fn from_str(mut text: &str) -> Result<Self, Self::Err> {
        let mut pieces = Vec::new();
        while let Some((before, after)) = text.split_once("%(") {
            let (name, after) = after.split_once(')').ok_or("a %( is not closed")?;
            let conversion = after.split_once(|c: char| c.is_ascii_alphabetic());
            let (flags, after) = conversion.ok_or("a %(name) lacks its s or d")?;
            pieces.push(Piece::Text(before.replace("%%", "%")));
            pieces.push(Piece::Attribute { name: name.to_owned(), flags: flags.to_owned() });
            text = after;
        }
        pieces.push(Piece::Text(text.replace("%%", "%")));
        Ok(Self(pieces))
    }
}

/// A strftime format that is known to work.
#[derive(Debug, Clone)]
pub(crate) struct DateFormat(String);

impl FromStr for DateFormat {
    type Err = jiff::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        strtime::format(text, &Zoned::default()).map(|_| Self(text.to_owned()))
    }
}
