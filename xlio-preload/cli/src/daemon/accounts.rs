//! What each tenant may use of the daemon.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use xlio_host::sync::lock;

use super::tenant::Tenant;

/// The time for which each request counts, and how far ahead of that a tenant may be.
const REQUEST_TIME: Duration = Duration::from_micros(250);
const BURST: Duration = Duration::from_secs(1);

pub struct Account {
    pub processes: Quota,
    pub connections: Quota,
    /// Each costs the namespace's other connections a filter for every segment.
    pub sequence_readers: Quota,
    /// Introductions that have been sent and not read. Their descriptors count against the daemon's user.
    pub unread: Quota,
    /// When the requests so far have been paid for.
    paid: Mutex<Instant>,
}

impl Account {
    /// Waits until the tenant may make another request.
    pub fn pace(&self) {
        let due = {
            let mut paid = lock(&self.paid);
            *paid = (*paid).max(Instant::now()) + REQUEST_TIME;
            *paid
        };
        let ahead = due.saturating_duration_since(Instant::now());
        std::thread::sleep(ahead.saturating_sub(BURST));
    }
}

#[derive(Default)]
pub struct Accounts(Mutex<HashMap<Tenant, Weak<Account>>>);

impl Accounts {
    pub fn of(&self, tenant: Tenant) -> Arc<Account> {
        let mut accounts = lock(&self.0);
        accounts.retain(|_, account| account.strong_count() > 0);
        (accounts.get(&tenant).and_then(Weak::upgrade)).unwrap_or_else(|| {
            let account = Arc::new(Account {
                processes: Quota::new(2048),
                connections: Quota::new(65_536),
                sequence_readers: Quota::new(32),
                unread: Quota::new(64),
                paid: Mutex::new(Instant::now()),
            });
            accounts.insert(tenant, Arc::downgrade(&account));
            account
        })
    }
}

pub struct Quota {
    pub limit: usize,
    used: AtomicUsize,
}

impl Quota {
    fn new(limit: usize) -> Self {
        let used = AtomicUsize::new(0);
        Self { limit, used }
    }

    pub fn take(&self) -> Option<Share<'_>> {
        let next = |used| (used < self.limit).then_some(used + 1);
        let taken = self.used.fetch_update(Relaxed, Relaxed, next);
        taken.ok().map(|_| Share(self))
    }
}

/// One unit of a quota, until it is dropped.
pub struct Share<'a>(&'a Quota);

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
    }
}
