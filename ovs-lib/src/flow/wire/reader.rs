//! The one place where input is checked against its length.

use crate::flow::matches::MAX_UNKNOWN_FIELDS;

/// Bytes that are not well-formed OpenFlow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// Something is longer than what holds it.
    #[error("it ends too early")]
    Truncated,
    /// A length, type or version is impossible.
    #[error("its {what} is {value}")]
    #[non_exhaustive]
    Impossible {
        /// Which number it is.
        what: &'static str,
        /// The number.
        value: u32,
    },
    /// A match has more fields than any switch knows.
    #[error("a match has more than {MAX_UNKNOWN_FIELDS} unknown fields")]
    TooManyFields,
}

impl DecodeError {
    pub(crate) fn impossible(what: &'static str, value: impl Into<u32>) -> Self {
        Self::Impossible { what, value: value.into() }
    }
}

/// Reads big-endian numbers from the front of a slice.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

macro_rules! read_numbers {
    ($($type:ident)+) => {$(
        pub(crate) fn $type(&mut self) -> Result<$type, DecodeError> {
            let (bytes, rest) = self.0.split_first_chunk().ok_or(DecodeError::Truncated)?;
            self.0 = rest;
            Ok($type::from_be_bytes(*bytes))
        }
    )+};
}

impl<'a> Reader<'a> {
    read_numbers!(u8 u16 u32 u64 u128);

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn take(&mut self, length: usize) -> Result<&'a [u8], DecodeError> {
        self.0.split_off(..length).ok_or(DecodeError::Truncated)
    }

    pub(crate) fn skip(&mut self, length: usize) -> Result<(), DecodeError> {
        self.take(length).map(drop)
    }

    /// Takes a property: its type, and its payload without the padding that follows.
    pub(crate) fn property(&mut self) -> Result<(u16, Self), DecodeError> {
        let (kind, length) = (self.u16()?, self.u16()?);
        let size =
            length.checked_sub(4).ok_or(DecodeError::impossible("property length", length))?;
        let payload = Self(self.take(size.into())?);
        self.skip(usize::from(length.wrapping_neg() % 8))?;
        Ok((kind, payload))
    }

    /// Takes a whole record whose length, a multiple of 8, is the 16 bits at offset `at`.
    pub(crate) fn record(&mut self, at: usize) -> Result<Self, DecodeError> {
        let mut ahead = Self(self.0);
        ahead.skip(at)?;
        match ahead.u16()? {
            length if length > 0 && length % 8 == 0 => self.take(length.into()).map(Self),
            length => Err(DecodeError::impossible("record length", length)),
        }
    }
}
