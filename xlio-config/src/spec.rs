//! The limits and other names that a key is declared with.

/// The constant part of a key's declaration.
#[derive(Debug)]
pub(crate) struct Spec {
    /// Empty when the key has no variable.
    pub variable: &'static str,
    /// Words that mean something else in the variable than in a file.
    pub legacy_words: &'static [(&'static str, &'static str)],
    pub min: i64,
    pub max: i64,
    pub power_of_two: bool,
    /// Upstream's default where ours differs.
    #[cfg_attr(not(feature = "schema"), expect(dead_code))]
    pub upstream: Option<&'static str>,
    pub no_effect: Option<&'static str>,
    /// Upstream has no such variable, so no existing script relies on a wrong value being tolerated.
    pub is_own: bool,
}

/// Starts the declaration of a key that `variable` also sets.
pub(crate) const fn var(variable: &'static str) -> Spec {
    Spec {
        variable,
        legacy_words: &[],
        min: i64::MIN,
        max: i64::MAX,
        power_of_two: false,
        upstream: None,
        no_effect: None,
        is_own: false,
    }
}

impl Spec {
    pub const fn own(self) -> Self {
        Self {
            is_own: true,
            ..self
        }
    }

    pub const fn min(self, min: i64) -> Self {
        Self { min, ..self }
    }

    pub const fn range(self, min: i64, max: i64) -> Self {
        Self { min, max, ..self }
    }

    pub const fn power_of_two(self) -> Self {
        Self {
            power_of_two: true,
            ..self
        }
    }

    pub const fn legacy(self, legacy_words: &'static [(&'static str, &'static str)]) -> Self {
        Self {
            legacy_words,
            ..self
        }
    }

    pub const fn upstream(self, default: &'static str) -> Self {
        Self {
            upstream: Some(default),
            ..self
        }
    }

    pub const fn no_effect(self, reason: &'static str) -> Self {
        Self {
            no_effect: Some(reason),
            ..self
        }
    }
}
