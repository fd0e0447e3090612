//! Who has sent a request, for the purpose of sharing memory and connections fairly.

use std::sync::Arc;

use crate::protocol::ids::WorkerId;

/// The sender of a request, as far as its credentials show. A body or a connection counts against its
/// principal's share.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub enum Principal {
    /// Anyone who has not shown a valid key, ticket or token so far.
    #[default]
    Unknown,
    /// The API key of this name, shown by its secret or by a ticket that was issued to it.
    Key(Arc<str>),
    /// A worker, shown by a join token or by its secret for reports.
    Worker(WorkerId),
}
