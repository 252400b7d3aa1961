//! Ports and tables as words: numbers, reserved names, and the bridge's own names.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt::{self, Display};
use std::str::FromStr;

use super::words::number;
use crate::flow::{Names, OfPort, ParseFlowError, TableId};

pub(super) static NO_NAMES: Names = Names::new();

/// The first number that stands in for an unknown name. No switch has such a port, so a flow that
/// holds one cannot be sent.
const FIRST_STAND_IN: u32 = 0x1_0000;

/// Reserved ports that print as numbers or under another name.
const OTHER_RESERVED: [(OfPort, &str); 2] = [(OfPort::ANY, "NONE"), (OfPort::new(0xfff7), "UNSET")];

/// Reads ports and tables.
pub(crate) struct Resolver<'a> {
    names: RefCell<Cow<'a, Names>>,
    /// The number for the next unknown port name, unless such a name is an error.
    stand_in: Cell<Option<u32>>,
}

impl<'a> Resolver<'a> {
    pub(crate) fn new(names: &'a Names) -> Self {
        Self { names: RefCell::new(Cow::Borrowed(names)), stand_in: Cell::new(None) }
    }

    /// Reads no names.
    pub(crate) fn numeric() -> Self {
        Self::new(&NO_NAMES)
    }

    /// Gives each port name that it meets a stand-in number.
    pub(crate) fn inventing() -> Self {
        Self { stand_in: Cell::new(Some(FIRST_STAND_IN)), ..Self::numeric() }
    }

    pub(crate) fn into_names(self) -> Names {
        self.names.into_inner().into_owned()
    }

    pub(super) fn port(&self, text: &str) -> Option<OfPort> {
        self.known_port(text).or_else(|| {
            let (name, number) = (unquote(text)?, self.stand_in.get()?);
            let mut names = self.names.borrow_mut();
            names.to_mut().add_port(&name, OfPort::new(number));
            self.stand_in.set(Some(number + 1));
            names.port(&name)
        })
    }

    /// As [`port`](Self::port), but it invents nothing.
    pub(super) fn known_port(&self, text: &str) -> Option<OfPort> {
        let numbered = || text.parse().ok().map(OfPort::new).filter(|port| port.short().is_some());
        reserved(text).or_else(numbered).or_else(|| self.names.borrow().port(&unquote(text)?))
    }

    pub(super) fn table(&self, text: &str) -> Option<TableId> {
        number(text).map(TableId).or_else(|| self.names.borrow().table(&unquote(text)?))
    }
}

/// Reads a port's number, or a reserved name such as `LOCAL`.
impl FromStr for OfPort {
    type Err = ParseFlowError;

    fn from_str(text: &str) -> Result<Self, ParseFlowError> {
        Resolver::numeric().port(text).ok_or_else(|| ParseFlowError::bad("a port", text))
    }
}

fn reserved(text: &str) -> Option<OfPort> {
    let mut names = OfPort::NAMES.into_iter().chain(OTHER_RESERVED);
    names.find(|(_, name)| name.eq_ignore_ascii_case(text)).map(|(port, _)| port)
}

/// A name: in double quotes with `\"` and `\\`, or bare if it starts with a letter.
fn unquote(text: &str) -> Option<Cow<'_, str>> {
    let Some(quoted) = text.strip_prefix('"') else {
        let is_name = text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        return is_name.then_some(text.into());
    };
    let (mut name, mut chars) = (String::new(), quoted.chars());
    loop {
        match chars.next()? {
            '"' => return chars.as_str().is_empty().then_some(name.into()),
            '\\' => name.push(chars.next().filter(|c| matches!(c, '"' | '\\'))?),
            c => name.push(c),
        }
    }
}

fn quote(name: &str, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    // A bare word could be taken for a reserved port or, in a `learn`, for a field.
    let is_plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric())
        && reserved(name).is_none()
        && crate::flow::Field::from_name(name).is_none();
    if is_plain {
        return out.write_str(name);
    }
    write!(out, "\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""))
}

/// A value that prints with a bridge's names.
pub(crate) struct Named<'a, T: ?Sized>(pub(crate) &'a T, pub(crate) &'a Names);

/// `ovs-ofctl` prints any name, but splits its input at these characters even inside quotes.
fn is_readable(name: &&str) -> bool {
    !name.contains([',', ' ', '(', ')', '/', ':', '=', '>'])
}

impl Display for Named<'_, OfPort> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(&port, names) = *self;
        let is_stand_in = port.short().is_none();
        let name = names.port_name(port).filter(|name| is_stand_in || is_readable(name));
        match name {
            Some(name) if port < OfPort::IN_PORT => quote(name, out),
            _ => port.fmt(out),
        }
    }
}

impl Display for Named<'_, TableId> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1.table_name(*self.0).filter(is_readable) {
            Some(name) => quote(name, out),
            None => self.0.fmt(out),
        }
    }
}
