//! Everything that a remote host must not be able to predict.

use std::hash::{Hash, Hasher};

use siphasher::sip::SipHasher24;

use crate::wire::FlowKey;

/// Keeps the uses of one secret independent of each other.
#[derive(Clone, Copy, Hash)]
pub(crate) enum Purpose {
    Table,
    Sequence,
    Cookie,
    Fragment,
}

pub(crate) struct Secret {
    keyed: SipHasher24,
    table: [u64; 5],
}

impl Secret {
    pub fn new(bytes: &[u8; 16]) -> Self {
        let mut secret = Self {
            keyed: SipHasher24::new_with_key(bytes),
            table: [0; 5],
        };
        secret.table = std::array::from_fn(|word| secret.sign(Purpose::Table, word));
        secret
    }

    /// A pseudorandom function of `value`.
    pub fn sign(&self, purpose: Purpose, value: impl Hash) -> u64 {
        let mut hasher = self.keyed;
        (purpose, value).hash(&mut hasher);
        hasher.finish()
    }

    /// A quick keyed hash for tables, whose output never leaves the process.
    #[inline]
    pub fn hash(&self, key: &FlowKey) -> u64 {
        let mix = |a: u64, b: u64| {
            let product = u128::from(a) * u128::from(b);
            product as u64 ^ (product >> 64) as u64
        };
        let [a, b, c, d, e] = self.table;
        let local = mix(key.local.0[0] ^ a, key.local.0[1] ^ b);
        let remote = mix(key.remote.0[0] ^ c, key.remote.0[1] ^ d);
        let ports = u64::from(key.local_port) << 16 | u64::from(key.remote_port);
        mix(local ^ remote ^ ports, e | 1)
    }
}
