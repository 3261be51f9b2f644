//! What `fi_pingpong` does not call.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use xlio_fabric_abi::*;
use xlio_tests::{Host, wait_until};

const NONE: *mut c_void = ptr::null_mut();

/// Opens an object, and leaks it.
unsafe fn open<T>(call: impl FnOnce(*mut *mut Fid) -> c_int) -> (*mut Fid, &'static T) {
    let mut fid = ptr::null_mut();
    assert_eq!(call(&mut fid), 0);
    // SAFETY: the caller names the type that the call makes.
    (fid, unsafe { &*fid.cast() })
}

#[test]
fn rma_atomics_counters_peeks_errors_and_refusals() -> anyhow::Result<()> {
    // SAFETY: these are libfabric's calls, as its inline functions make them.
    Host::alone()?.enter(|| unsafe {
        let provider = &*xlio_fi::fi_prov_ini();
        let mut info = ptr::null_mut();
        assert_eq!(
            (provider.getinfo)(
                version(1, 17),
                ptr::null(),
                ptr::null(),
                0,
                ptr::null(),
                &mut info
            ),
            0
        );
        let (f, fabric) = open::<Fabric>(|out| (provider.fabric)((*info).fabric_attr, out, NONE));
        let (d, domain) = open::<Domain>(|out| ((*fabric.ops).domain)(f, info, out, NONE));
        let (a, av) = open::<Av>(|out| ((*domain.ops).av_open)(d, &mut mem::zeroed(), out, NONE));
        let mut attributes = CqAttr {
            format: FI_CQ_FORMAT_TAGGED,
            wait_obj: FI_WAIT_FD,
            ..mem::zeroed()
        };
        let (c, cq) = open::<Cq>(|out| ((*domain.ops).cq_open)(d, &mut attributes, out, NONE));
        let (e, ep) = open::<Ep>(|out| ((*domain.ops).endpoint)(d, info, out, NONE));
        let (n, counter) =
            open::<Cntr>(|out| ((*domain.ops).cntr_open)(d, &mut mem::zeroed(), out, NONE));
        let base = &*ep.fid.ops;
        assert_eq!(
            [
                (base.bind)(e, a, 0),
                (base.bind)(e, n, FI_READ | FI_WRITE),
                (base.bind)(e, c, FI_SEND | FI_RECV),
                (base.control)(e, FI_ENABLE, NONE)
            ],
            [0; 4]
        );

        let (ops, cm) = (&*domain.ops, &*ep.cm);
        for slot in [
            (*fabric.ops).passive_ep,
            ops.scalable_ep,
            ops.srx_ctx,
            cm.connect,
            cm.listen,
            (*ep.collective).slots[0],
        ] {
            assert_eq!(slot(), -libc::ENOSYS as isize);
        }

        let (mut name, mut len, mut peer) = ([0u8; 64], 64, 9);
        assert_eq!((cm.getname)(e, name.as_mut_ptr().cast(), &mut len), 0);
        assert_eq!(
            (
                ((*av.ops).insert)(a, name.as_mut_ptr().cast(), 1, &mut peer, 0, NONE),
                peer
            ),
            (1, 0)
        );
        let next = || {
            let mut entry = CqErrEntry::default();
            match ((*cq.ops).sread)(c, (&raw mut entry).cast(), 1, NONE, 60_000) {
                1 => {}
                error => assert_eq!(
                    (error, ((*cq.ops).readerr)(c, &mut entry, 0)),
                    (-FI_EAVAIL as isize, 1)
                ),
            }
            entry
        };

        let (memory, text) = (
            Box::into_raw(Box::new([0u8; 8])),
            c"data".as_ptr().cast_mut().cast(),
        );
        open::<Mr>(|out| {
            ((*domain.mr).reg)(
                d,
                memory.cast(),
                8,
                FI_REMOTE_READ | FI_REMOTE_WRITE,
                0,
                77,
                0,
                out,
                NONE,
            )
        });
        assert_eq!(((*ep.rma).injectdata)(e, text, 4, 5, peer, 2, 77), 0);
        let done = next().entry;
        assert_eq!(
            (done.flags, done.data, &*memory),
            (
                FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
                5,
                b"\0\0data\0\0"
            )
        );
        for (key, offset, errno) in [(78, 0, libc::EKEYREJECTED), (77, 5, libc::EFAULT)] {
            assert_eq!(
                ((*ep.rma).write)(e, text, 4, NONE, peer, offset, key, text),
                0
            );
            let done = next();
            assert_eq!((done.err, done.entry.op_context), (errno, text.addr()));
        }

        let part = libc::iovec {
            iov_base: memory.cast(),
            iov_len: 3,
        };
        let message = MsgTagged {
            msg_iov: &part,
            iov_count: 1,
            tag: 6,
            context: text,
            ..mem::zeroed()
        };
        let probe = |flags| {
            assert_eq!(((*ep.tagged).recvmsg)(e, &message, flags), 0);
            next()
        };
        assert_eq!(probe(FI_PEEK).err, libc::ENOMSG);
        assert_eq!(((*ep.tagged).inject)(e, text, 4, peer, 6), 0);
        wait_until("the message is there", || {
            Ok(probe(FI_PEEK | FI_CLAIM).entry.len == 4)
        })?;
        let done = probe(FI_CLAIM);
        assert_eq!(
            (done.err, done.entry.len, done.olen, &*memory),
            (FI_ETRUNC, 3, 1, b"datata\0\0")
        );

        // These are FI_UINT8, FI_LONG_DOUBLE and FI_SUM.
        let (bytes, long_double, sum) = (1, 12, 2);
        let (atomic, counts, mut most) = (&*ep.atomic, &*counter.ops, 0);
        assert_eq!(
            (atomic.writevalid)(e, long_double, sum, &mut most),
            -libc::EOPNOTSUPP
        );
        assert_eq!(
            ((atomic.readwritevalid)(e, bytes, sum, &mut most), most),
            (0, 4096)
        );
        let (mut ones, mut earlier) = ([1u8; 4], [0u8; 4]);
        let (ones, result) = (ones.as_mut_ptr().cast(), earlier.as_mut_ptr().cast());
        assert_eq!(
            (atomic.readwrite)(
                e, ones, 4, NONE, result, NONE, peer, 0, 77, bytes, sum, text
            ),
            0
        );
        assert_eq!(next().entry.flags, FI_ATOMIC | FI_READ);
        assert_eq!((&earlier, &*memory), (b"data", b"ebubta\0\0"));
        assert_eq!(((counts.read)(n), (counts.readerr)(n)), (2, 2));
        assert_eq!(
            [2, 3].map(|count| (counts.wait)(n, count, 1)),
            [0, -libc::ETIMEDOUT]
        );
        assert_eq!(((*counter.fid.ops).close)(n), -libc::EBUSY);

        // A vector is read while the program sleeps on the queue's descriptor.
        let mut sleep = libc::pollfd {
            fd: -1,
            events: libc::POLLIN,
            revents: 0,
        };
        assert_eq!(
            ((*cq.fid.ops).control)(c, FI_GETWAIT, (&raw mut sleep.fd).cast()),
            0
        );
        let try_wait = || ((*fabric.ops).trywait)(f, [c].as_mut_ptr(), 1);
        assert_eq!((try_wait(), libc::poll(&mut sleep, 1, 0)), (0, 0));
        let halves = [2, 0].map(|offset| libc::iovec {
            iov_base: result.byte_add(offset),
            iov_len: 2,
        });
        assert_eq!(
            ((*ep.rma).readv)(e, halves.as_ptr(), NONE, 2, peer, 0, 77, text),
            0
        );
        assert_eq!(
            (libc::poll(&mut sleep, 1, 60_000), try_wait()),
            (1, -libc::EAGAIN)
        );
        assert_eq!((next().entry.len, &earlier), (4, b"ubeb"));

        assert_eq!(((*domain.fid.ops).close)(d), 0);
        assert_eq!(
            ((*ep.msg).inject)(e, text, 4, peer),
            -FI_EOPBADSTATE as isize
        );
        assert_eq!(
            [n, e, c, a, f].map(|fid| ((*(*fid).ops).close)(fid)),
            [0; 5]
        );
        Ok(())
    })
}
