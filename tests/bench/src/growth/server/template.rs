//! JSON that is serialized once, so that 100,000 messages cost little even in a debug build.

use std::fmt::{Display, Write};

use serde_json::Value;

/// `value` as it stands in a message: spaced as Python writes it, and escaped for the string that
/// oslo.messaging wraps it in.
pub(super) fn escaped(value: &Value) -> String {
    let spaced = value.to_string().replace(",\"", ", \"").replace("\":", "\": ");
    let quoted = Value::from(spaced).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// A list of values that are already [`escaped`].
pub(super) fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(", "))
}

/// [`escaped`] text with holes. `$name$` is one within a string, and `"<name>"` is one for a whole
/// value.
pub(super) struct Template(Vec<String>);

impl Template {
    pub(super) fn new(shape: &Value) -> Self {
        let text = escaped(shape).replace("\\\"<", "$").replace(">\\\"", "$");
        Self(text.split('$').map(str::to_owned).collect())
    }

    pub(super) fn fill(&self, values: &[(&str, &dyn Display)]) -> String {
        let mut text = String::new();
        for parts in self.0.chunks(2) {
            text.push_str(&parts[0]);
            if let Some(hole) = parts.get(1) {
                let value = values.iter().find(|(name, _)| name == hole);
                let (_, value) = value.unwrap_or_else(|| panic!("no value for {hole}"));
                write!(text, "{value}").expect("writing to a string");
            }
        }
        text
    }
}

/// Fills the template of a shape, which is made on first use.
macro_rules! fill {
    ($shape:expr $(, $name:ident = $value:expr)* $(,)?) => {{
        use $crate::growth::server::template::Template;
        static TEMPLATE: std::sync::LazyLock<Template> =
            std::sync::LazyLock::new(|| Template::new(&$shape));
        TEMPLATE.fill(&[$((stringify!($name), &$value)),*])
    }};
}
pub(super) use fill;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_filled_template_reads_back_through_both_layers() {
        let items = list([escaped(&json!({"inner": "{\"a\":1}"})), escaped(&Value::Null)]);
        let text = fill!(json!({"name": "vm-$n$", "n": "<n>", "all": "<all>"}), n = 7, all = items);
        let unwrapped: String = serde_json::from_str(&format!("\"{text}\"")).unwrap();
        assert_eq!(
            serde_json::from_str::<Value>(&unwrapped).unwrap(),
            json!({"name": "vm-7", "n": 7, "all": [{"inner": "{\"a\": 1}"}, null]})
        );
    }
}
