//! Received buffers on loan to the application.

use std::sync::{Arc, Mutex};

use xlio_host::sync::lock;
use xlio_socket::ultra::RecvBuf;

use super::guarded;
use super::types::{xlio_buf, xlio_poll_group_t, xlio_socket_t};

#[repr(C)]
struct Loan {
    public: xlio_buf,
    data: Option<RecvBuf>,
    spares: Arc<Spares>,
}

/// Records to use again, so that a message allocates nothing. `None` once the group is gone.
#[expect(clippy::vec_box, reason = "the application holds their addresses")]
pub(super) struct Spares(Mutex<Option<Vec<Box<Loan>>>>);

impl Default for Spares {
    fn default() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }
}

impl Spares {
    #[inline]
    pub(super) fn lend(self: &Arc<Self>, data: RecvBuf) -> *mut xlio_buf {
        let spare = lock(&self.0).as_mut().and_then(Vec::pop);
        let mut loan = spare.unwrap_or_else(|| {
            Box::new(Loan {
                public: xlio_buf { userdata: 0 },
                data: None,
                spares: self.clone(),
            })
        });
        loan.data = Some(data);
        Box::into_raw(loan).cast()
    }

    pub(super) fn close(&self) {
        let spares = lock(&self.0).take();
        drop(spares);
    }
}

/// Gives a received buffer back, once. Any thread may, also after its socket or group is gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_buf_free(sock: xlio_socket_t, buf: *mut xlio_buf) {
    let _ = sock;
    if !buf.is_null() {
        guarded(|| {
            let mut loan = Box::from_raw(buf.cast::<Loan>());
            loan.data = None;
            let spares = loan.spares.clone();
            if let Some(spares) = &mut *lock(&spares.0) {
                spares.push(loan);
            }
        });
    }
}

/// The same as `xlio_socket_buf_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_poll_group_buf_free(group: xlio_poll_group_t, buf: *mut xlio_buf) {
    xlio_socket_buf_free(group, buf);
}
