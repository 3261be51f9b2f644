//! Named values about one thing, and their form as a line of text.

use std::fmt;

/// A field of a [`Record`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    /// A count or a size.
    Number(u64),
    /// Text without control characters.
    Text(String),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// Named values about a process, an engine or a socket. Later versions may add kinds and fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    kind: String,
    fields: Vec<(String, Value)>,
}

impl Record {
    /// An empty record. Kinds and field names hold lower-case letters, digits and `_`.
    pub fn new(kind: &str) -> Self {
        Self {
            kind: kind.into(),
            fields: Vec::new(),
        }
    }

    /// With a number set.
    #[must_use]
    pub fn number(self, name: &str, number: impl Into<u64>) -> Self {
        self.with(name, Value::Number(number.into()))
    }

    /// With a text set. Control characters become spaces.
    #[must_use]
    pub fn text(self, name: &str, text: impl fmt::Display) -> Self {
        let text = text.to_string().replace(char::is_control, " ");
        self.with(name, Value::Text(text))
    }

    fn with(mut self, name: &str, value: Value) -> Self {
        match self.fields.iter_mut().find(|(other, _)| other == name) {
            Some((_, old)) => *old = value,
            None => self.fields.push((name.into(), value)),
        }
        self
    }

    /// What it describes.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Its fields, in the order in which they were first set.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.fields.iter().map(|(name, value)| (&**name, value))
    }

    /// One field.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.fields()
            .find_map(|(other, value)| (other == name).then_some(value))
    }

    /// One field, if it is a number.
    pub fn count(&self, name: &str) -> Option<u64> {
        match self.get(name)? {
            Value::Number(number) => Some(*number),
            Value::Text(_) => None,
        }
    }

    /// Fields are set apart by tabs. A number follows `=`, and a text `:`.
    pub(crate) fn encode(&self) -> String {
        let fields = self.fields().map(|(name, value)| match value {
            Value::Number(number) => format!("\t{name}={number}"),
            Value::Text(text) => format!("\t{name}:{text}"),
        });
        fields.fold(self.kind.clone(), |line, field| line + &field) + "\n"
    }

    /// The writer is not trusted: what it says ends up on terminals and in metrics.
    pub(crate) fn decode(line: &str) -> Option<Self> {
        const MAX_FIELDS: usize = 128;
        fn name(text: &str) -> Option<&str> {
            let plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
            (!text.is_empty() && text.bytes().all(plain)).then_some(text)
        }
        let mut parts = line.trim_end_matches('\n').split('\t');
        let record = Self::new(name(parts.next()?)?);
        parts.take(MAX_FIELDS).try_fold(record, |record, field| {
            let (key, value) = field.split_at(field.find(['=', ':'])?);
            Some(match value.split_at(1) {
                ("=", number) => record.number(name(key)?, number.parse::<u64>().ok()?),
                (_, text) => record.text(name(key)?, text),
            })
        })
    }
}

/// `kind name=value ...`, with quotes round a text that needs them.
impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind)?;
        self.fields().try_for_each(|(name, value)| match value {
            Value::Text(text) if text.contains([' ', '"']) => write!(f, " {name}={text:?}"),
            _ => write!(f, " {name}={value}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        let record = Record::new("socket")
            .text("reason", "a\tb=1\n\x1b[2J: c")
            .number("fd", u64::MAX);
        assert_eq!(Record::decode(&record.encode()), Some(record));
        for line in ["", "A\tb=1", "a\tb{=1", "a\tb=x", "a\tb", "a\t=1"] {
            assert_eq!(Record::decode(line), None, "{line:?}");
        }
        let escape = Record::decode("a\tb:\x1b[2J").unwrap();
        assert_eq!(escape.to_string(), "a b=\" [2J\"");
    }
}
