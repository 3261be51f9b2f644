//! The types of the back ends that this build leaves out. They have no values, so that a caller compiles
//! the same with any features, and its code for a missing back end is never reached.

#[cfg(not(feature = "mlx5"))]
pub mod mlx5 {
    use std::io;
    use std::os::fd::OwnedFd;

    use crate::{Flow, OpenError, RuleRequest};

    /// Needs the feature `mlx5`.
    #[derive(Debug)]
    pub enum RuleMaker {}

    /// Needs the feature `mlx5`.
    #[derive(Debug)]
    pub enum ForeignRule {}

    #[expect(missing_docs, reason = "the real one has them")]
    impl RuleMaker {
        pub fn new(_ifindex: u32) -> Result<Self, OpenError> {
            Err(OpenError::Unsupported("mlx5 in this build"))
        }

        pub fn create(&self, _device: OwnedFd, _request: &RuleRequest) -> io::Result<ForeignRule> {
            match *self {}
        }
    }

    #[expect(missing_docs, reason = "the real one has them")]
    impl ForeignRule {
        pub fn handle(&self) -> u32 {
            match *self {}
        }
    }

    impl RuleRequest {
        /// Without the feature `mlx5`, no flow calls for a rule.
        pub fn is_needed_by(&self, _flow: &Flow) -> bool {
            false
        }
    }
}

#[cfg(not(feature = "xdp"))]
pub mod xdp {
    use std::os::fd::{OwnedFd, RawFd};

    use crate::{OpenError, Steering};

    /// Needs the feature `xdp`.
    #[derive(Clone, Debug)]
    pub enum XdpAttachment {}

    #[expect(missing_docs, reason = "the real one has them")]
    impl XdpAttachment {
        pub fn from_link(_link: OwnedFd, _ifindex: u32) -> Result<Self, OpenError> {
            Err(OpenError::Unsupported("xdp in this build"))
        }

        pub fn into_link(self) -> Option<OwnedFd> {
            match self {}
        }

        pub fn ifindex(&self) -> u32 {
            match *self {}
        }

        pub fn descriptors(&self) -> [RawFd; 2] {
            match *self {}
        }
    }

    impl Steering {
        /// Without the feature `xdp`, there is none.
        pub fn xdp_attachment(&self) -> Option<XdpAttachment> {
            None
        }
    }
}
