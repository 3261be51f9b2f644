//! How booleans, numbers, sizes, strings and choices are read and shown.

use config::{Value, ValueKind};
use serde_json::Value as Json;

use crate::error::quoted;
use crate::spec::Spec;

/// The type of a key.
pub(crate) trait Setting {
    /// Replaces the value, or says what is wrong with `raw`.
    fn set(&mut self, raw: &Value, spec: &Spec) -> Result<(), Invalid>;
    fn shape(&self, spec: &Spec) -> Shape;
    fn to_json(&self) -> Json;
}

/// Why a value was refused.
pub(crate) enum Invalid {
    /// It is none of the allowed values, which the key's [`Shape`] lists.
    NotAllowed,
    /// One part of it is wrong. The origin is that part's, when it has its own.
    Part {
        origin: Option<String>,
        message: String,
    },
}

impl Invalid {
    pub fn part(raw: &Value, message: impl Into<String>) -> Self {
        Self::Part {
            origin: raw.origin().map(str::to_owned),
            message: message.into(),
        }
    }
}

/// The values that a key allows.
pub(crate) enum Shape {
    Boolean,
    Integer { min: i64, max: i64 },
    Size { min: i64, max: i64 },
    Text,
    Choice(&'static [Spelling]),
    Cpus,
    Interfaces,
    Rules,
}

impl Shape {
    /// The allowed number that is nearest to the one in `text`, if that is a number.
    pub fn nearest(&self, text: &str, spec: &Spec) -> Option<i64> {
        let word = text.trim().to_ascii_lowercase();
        let number = match *self {
            Self::Integer { min, max } => integer(&word)?.clamp(min, max),
            Self::Size { min, max } => size(&word)?.clamp(min, max),
            _ => return None,
        };
        if spec.power_of_two {
            number.checked_ilog2().map(|exponent| 1 << exponent)
        } else {
            Some(number)
        }
    }

    /// The allowed values in words, for errors and the reference.
    pub fn describe(&self, spec: &Spec) -> String {
        let power = if spec.power_of_two {
            ", a power of two"
        } else {
            ""
        };
        match *self {
            Self::Boolean => "true or false".into(),
            Self::Integer { min, max } => format!("an integer from {min} to {max}{power}"),
            Self::Size {
                min: 0,
                max: i64::MAX,
            } => format!("a size such as 64 KiB{power}"),
            Self::Size { min, max: i64::MAX } => format!("a size from {}", size_text(min as u64)),
            Self::Size { min, max } => {
                format!(
                    "a size from {} to {}",
                    size_text(min as u64),
                    size_text(max as u64)
                )
            }
            Self::Text => "text".into(),
            Self::Choice(spellings) => {
                let each = spellings
                    .iter()
                    .map(|s| format!("{} ({})", s.name, s.number));
                each.collect::<Vec<_>>().join(", ")
            }
            Self::Cpus => "a list such as 0,2,4-7, a mask such as 0x0f, or -1".into(),
            Self::Interfaces => "a list of NAME, NAME:packet, NAME:xdp or NAME:mlx5".into(),
            Self::Rules => "a list of groups, each with name, id and actions".into(),
        }
    }
}

/// A size in the largest unit that divides it.
pub(crate) fn size_text(bytes: u64) -> String {
    [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|&(shift, _)| bytes != 0 && bytes.trailing_zeros() >= shift)
        .map_or_else(
            || bytes.to_string(),
            |(shift, unit)| format!("{} {unit}", bytes >> shift),
        )
}

/// The text of a scalar. Readers keep every scalar as text, so all layers share one parser.
pub(crate) fn text(raw: &Value) -> Result<&str, Invalid> {
    match &raw.kind {
        ValueKind::String(text) => Ok(text),
        _ => Err(Invalid::NotAllowed),
    }
}

/// A raw value as a message shows it.
pub(crate) fn shown(raw: &Value) -> String {
    match &raw.kind {
        ValueKind::String(text) => quoted(text),
        ValueKind::Array(_) => "a list".into(),
        ValueKind::Table(_) => "an object".into(),
        _ => "null".into(),
    }
}

fn word(raw: &Value) -> Result<String, Invalid> {
    Ok(text(raw)?.trim().to_ascii_lowercase())
}

fn boolean(word: &str) -> Option<bool> {
    match word {
        "true" | "on" | "yes" | "enable" | "enabled" | "1" => Some(true),
        "false" | "off" | "no" | "disable" | "disabled" | "0" => Some(false),
        _ => None,
    }
}

fn integer(word: &str) -> Option<i64> {
    match word.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok()?.try_into().ok(),
        // Some JSON writers give every number a fraction. "1.000" may be a thousand: refuse it.
        None => word.strip_suffix(".0").unwrap_or(word).parse().ok(),
    }
}

/// Units are powers of 1024 however they are spelled, as upstream's are.
fn size(word: &str) -> Option<i64> {
    if let Some(bytes) = integer(word) {
        return Some(bytes);
    }
    let number = word.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: i64 = match &word[number.len()..] {
        "b" => 1,
        "k" | "kb" | "ki" | "kib" => 1 << 10,
        "m" | "mb" | "mi" | "mib" => 1 << 20,
        "g" | "gb" | "gi" | "gib" => 1 << 30,
        "t" | "tb" | "ti" | "tib" => 1 << 40,
        _ => return None,
    };
    let (whole, fraction) = number
        .trim_end()
        .split_once('.')
        .unwrap_or((number.trim_end(), "0"));
    if fraction.len() > 2 {
        return None;
    }
    let scale = 10_i64.pow(fraction.len() as u32);
    let part = i64::from(fraction.parse::<u8>().ok()?) * unit / scale;
    i64::from(whole.parse::<u32>().ok()?)
        .checked_mul(unit)?
        .checked_add(part)
}

fn within(number: Option<i64>, shape: Shape, spec: &Spec) -> Result<i64, Invalid> {
    let (Shape::Integer { min, max } | Shape::Size { min, max }) = shape else {
        return Err(Invalid::NotAllowed);
    };
    number
        .filter(|n| (min..=max).contains(n) && (!spec.power_of_two || n.count_ones() <= 1))
        .ok_or(Invalid::NotAllowed)
}

impl Setting for bool {
    fn set(&mut self, raw: &Value, _: &Spec) -> Result<(), Invalid> {
        *self = boolean(&word(raw)?).ok_or(Invalid::NotAllowed)?;
        Ok(())
    }

    fn shape(&self, _: &Spec) -> Shape {
        Shape::Boolean
    }

    fn to_json(&self) -> Json {
        (*self).into()
    }
}

macro_rules! numbers {
    ($( $ty:ty: $shape:ident, $parse:ident; )+) => {$(
        impl Setting for $ty {
            fn set(&mut self, raw: &Value, spec: &Spec) -> Result<(), Invalid> {
                *self = within($parse(&word(raw)?), self.shape(spec), spec)? as $ty;
                Ok(())
            }

            fn shape(&self, spec: &Spec) -> Shape {
                Shape::$shape {
                    min: spec.min.max(<$ty>::MIN as i64),
                    max: i128::from(spec.max).min(<$ty>::MAX.into()) as i64,
                }
            }

            fn to_json(&self) -> Json {
                (*self).into()
            }
        }
    )+};
}

numbers! {
    i32: Integer, integer;
    u32: Integer, integer;
    u64: Size, size;
}

impl Setting for String {
    fn set(&mut self, raw: &Value, _: &Spec) -> Result<(), Invalid> {
        text(raw)?.trim().clone_into(self);
        Ok(())
    }

    fn shape(&self, _: &Spec) -> Shape {
        Shape::Text
    }

    fn to_json(&self) -> Json {
        self.as_str().into()
    }
}

/// The ways to write one variant of a choice.
pub(crate) struct Spelling {
    pub number: i64,
    pub name: &'static str,
    pub aliases: &'static [&'static str],
}

/// An enum declared with `choices!`.
pub(crate) trait Choice: Copy + 'static {
    const VALUES: &[Self];
    const SPELLINGS: &[Spelling];
    fn name(self) -> &'static str;
}

fn choose(spellings: &[Spelling], word: &str) -> Option<usize> {
    if let Some(number) = integer(word) {
        return spellings.iter().position(|s| s.number == number);
    }
    let switch = boolean(word).map(|on| if on { "enable" } else { "disable" });
    spellings
        .iter()
        .position(|s| s.name == word || s.aliases.contains(&word) || Some(s.name) == switch)
}

impl<T: Choice> Setting for T {
    fn set(&mut self, raw: &Value, _: &Spec) -> Result<(), Invalid> {
        *self = T::VALUES[choose(T::SPELLINGS, &word(raw)?).ok_or(Invalid::NotAllowed)?];
        Ok(())
    }

    fn shape(&self, _: &Spec) -> Shape {
        Shape::Choice(T::SPELLINGS)
    }

    fn to_json(&self) -> Json {
        self.name().into()
    }
}
