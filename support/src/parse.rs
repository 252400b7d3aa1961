//! What the types that are read from text share.

/// Text or a number that is not a valid value of the type asked for.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{input:?} is not {expected}")]
pub struct ParseError {
    input: String,
    expected: &'static str,
}

impl ParseError {
    /// Says that `input` is not what was `expected`, such as "a UUID". The input may be untrusted,
    /// so only its first 64 characters are kept.
    pub fn new(input: &str, expected: &'static str) -> Self {
        let input = input.chars().take(64).collect();
        Self { input, expected }
    }
}

/// Serializes a type as its `Display` text, and deserializes it through `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = String::deserialize(deserializer)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;
