//! Each key is declared once. Its field, default, parser, schema and reference entry all follow.

/// Declares structs of settings. A key reads `name: Type = default, spec;` and a nested section
/// reads `name: Type,` after `=>`.
macro_rules! sections {
    ($(
        #[doc = $about:literal]
        $name:ident {
            $( $(#[doc = $doc:literal])+ $field:ident $(as $key:literal)? : $ty:ty = $default:expr, $spec:expr; )*
            $( => $( $child:ident : $child_ty:ty ),+ )?
        }
    )+) => {$(
        #[doc = $about]
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(default, deny_unknown_fields, inline))]
        #[non_exhaustive]
        pub struct $name {
            $(
                $(#[doc = $doc])+
                #[cfg_attr(feature = "schema", schemars(
                    with = "serde_json::Value",
                    transform = crate::property::of_key::<$ty>($default, $spec),
                    $(rename = $key,)?
                ))]
                pub $field: $ty,
            )*
            $($( #[allow(missing_docs, reason = "its type says what it is")] pub $child: $child_ty, )+)?
        }

        #[allow(clippy::derivable_impls, reason = "the defaults come from the declaration")]
        impl Default for $name {
            fn default() -> Self {
                Self { $( $field: $default, )* $($( $child: Default::default(), )+)? }
            }
        }

        impl $crate::key::Section for $name {
            fn describe(prefix: &str, keys: &mut Vec<$crate::key::Key>) {
                $( keys.push($crate::key::Key::new(
                    [prefix, sections!(@name $field $($key)?)].concat(),
                    concat!($($doc),+),
                    &const { $spec },
                )); )*
                $($( <$child_ty>::describe(&[prefix, stringify!($child), "."].concat(), keys); )+)?
            }

            fn get(&self, path: &str) -> Option<&dyn $crate::value::Setting> {
                match path.split_once('.').unwrap_or((path, "")) {
                    $( (sections!(@name $field $($key)?), "") => Some(&self.$field), )*
                    $($( (stringify!($child), rest) => self.$child.get(rest), )+)?
                    _ => None,
                }
            }

            fn get_mut(&mut self, path: &str) -> Option<&mut dyn $crate::value::Setting> {
                match path.split_once('.').unwrap_or((path, "")) {
                    $( (sections!(@name $field $($key)?), "") => Some(&mut self.$field), )*
                    $($( (stringify!($child), rest) => self.$child.get_mut(rest), )+)?
                    _ => None,
                }
            }
        }
    )+};
    (@name $field:ident) => { stringify!($field) };
    (@name $field:ident $key:literal) => { $key };
}

/// Declares enums whose variants have upstream's number, a name, and further accepted spellings.
macro_rules! choices {
    ($(
        #[doc = $about:literal]
        $name:ident {
            $( #[doc = $doc:literal] $variant:ident = $number:literal $word:literal $(| $alias:literal)*, )+
        }
    )+) => {$(
        #[doc = $about]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $( #[doc = $doc] $variant, )+
        }

        impl $crate::value::Choice for $name {
            const VALUES: &[Self] = &[$( Self::$variant ),+];
            const SPELLINGS: &[$crate::value::Spelling] = &[$(
                $crate::value::Spelling { number: $number, name: $word, aliases: &[$($alias),*] }
            ),+];

            fn name(self) -> &'static str {
                Self::SPELLINGS[self as usize].name
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str($crate::value::Choice::name(*self))
            }
        }
    )+};
}
