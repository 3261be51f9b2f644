//! From a socket's addresses to one of the named interfaces.

use xlio_engine::route_on_link;
use xlio_host::{Host, Link, Route, RouteKey, Shadow};

use super::Runtime;
use crate::Reason;
use crate::first_adoption::Step;
use crate::interface::Interface;

/// The way to one destination.
pub(crate) struct Hop {
    pub(crate) interface: &'static Interface,
    pub(crate) link: Link,
    pub(crate) route: Route,
}

impl Runtime {
    /// The named interfaces that exist.
    pub(crate) fn links(&'static self) -> impl Iterator<Item = (&'static Interface, Link)> {
        self.interfaces_of(0).iter().filter_map(|interface| {
            let known = interface.engine().map(|engine| engine.link().clone());
            Some((
                interface,
                known.or_else(|| self.host().link(&interface.name.name).ok())?,
            ))
        })
    }

    /// Refuses a socket that was made in another network namespace.
    pub(crate) fn check_namespace(&self, shadow: Shadow<'_>) -> Result<(), Reason> {
        let ours = self.host().with_routes(|routes| Ok(routes.namespace()))?;
        (ours == shadow.namespace())
            .then_some(())
            .ok_or(Reason::OtherNamespace)
    }

    /// Comes before a socket's admission to `interface`. It refuses one that would need a ring too many,
    /// or would have to wait for the keeper or a ring.
    pub(crate) fn expect_socket(&self, interface: &Interface, link: &Link) -> Result<(), Reason> {
        self.context.check_keeper()?;
        interface.check_opening()?;
        if self.options().prefers_faster_path() {
            interface.check_closing()?;
        }
        self.check_capabilities()?;
        if interface.has_ring() || !self.options().prefers_faster_path() {
            return Ok(());
        }
        interface.check_room(link)?;
        self.context.first_adoption.pause_after(Step::Route)?;
        self.need_housekeeping(true)?;
        self.context
            .first_adoption
            .pause_after(Step::Housekeeping)?;
        self.context.want_keeper()
    }

    /// For a socket that was last refused because a ring was being opened. It costs less than a whole try.
    pub(crate) fn continue_opening(&self) -> Result<(), Reason> {
        self.context.check_keeper()?;
        self.interfaces
            .iter()
            .try_for_each(Interface::continue_opening)
    }

    /// The named interface that the kernel would send this through.
    pub(crate) fn hop(&'static self, key: &RouteKey) -> Result<Hop, Reason> {
        let route = route_on_link(self.host(), key)?;
        let named = self.links().find(|(_, link)| link.index == route.interface);
        let (interface, link) = named.ok_or(Reason::InterfaceNotNamed)?;
        Ok(Hop {
            interface,
            link,
            route,
        })
    }
}
