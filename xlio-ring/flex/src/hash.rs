//! Receive-side scaling in software, as adapters do it.

use xlio_ring::HASH_KEY;

/// The Toeplitz hash of an Ethernet frame's addresses and ports, with [`HASH_KEY`].
///
/// A fragment, or a packet that is neither TCP nor UDP, has only its addresses hashed. Any other
/// frame gives 0.
pub fn flow_hash(frame: &[u8]) -> u32 {
    let (addresses, ports) = fields(frame).unwrap_or_default();
    let mut hash = 0;
    for (&byte, window) in addresses.iter().chain(ports).zip(HASH_KEY.windows(5)) {
        let window = window
            .iter()
            .fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        for bit in 0..8 {
            hash ^= (window >> (8 - bit)) as u32 * u32::from(byte >> (7 - bit) & 1);
        }
    }
    hash
}

fn fields(frame: &[u8]) -> Option<(&[u8], &[u8])> {
    let tag = if frame.get(12..14)? == [0x81, 0] {
        4
    } else {
        0
    };
    let (kind, ip) = frame.get(12 + tag..)?.split_first_chunk()?;
    let (addresses, protocol, transport) = match kind {
        [0x08, 0x00] if ip.len() >= 20 => {
            let is_fragment = ip[6] & 0x3f != 0 || ip[7] != 0;
            (
                &ip[12..20],
                if is_fragment { 0 } else { ip[9] },
                usize::from(ip[0] & 15) * 4,
            )
        }
        [0x86, 0xdd] if ip.len() >= 40 => (&ip[8..40], ip[6], 40),
        _ => return None,
    };
    let ports = ip
        .get(transport..transport + 4)
        .filter(|_| matches!(protocol, 6 | 17));
    Some((addresses, ports.unwrap_or_default()))
}
