//! A caller's place in a distributed trace.

/// What W3C Trace Context asks a receiver to keep of `tracestate`.
const MAX_STATE_LEN: usize = 512;

/// The W3C Trace Context headers of a request, checked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceContext {
    /// The trace that the request is part of.
    pub trace_id: u128,
    /// The caller's span.
    pub parent_id: u64,
    /// Whether the caller records this trace.
    pub is_sampled: bool,
    /// The entries of `tracestate` that fit in 512 bytes.
    pub state: String,
}

impl TraceContext {
    /// `None` if `traceparent` is malformed, and then the request starts a trace of its own.
    pub fn parse(traceparent: &str, tracestate: &str) -> Option<Self> {
        let mut fields = traceparent.split('-');
        let mut hex = |digits| lower_hex(fields.next()?, digits);
        let version = hex(2).filter(|&version| version != 0xff)?;
        let trace_id = hex(32).filter(|&id| id != 0)?;
        let parent_id = hex(16).filter(|&id| id != 0)? as u64;
        let is_sampled = hex(2)? & 1 == 1;
        // Only a later version may have more fields.
        let is_whole = version > 0 || fields.next().is_none();
        is_whole.then(|| Self { trace_id, parent_id, is_sampled, state: whole_entries(tracestate).to_owned() })
    }

    pub(crate) fn traceparent(&self) -> String {
        format!("00-{:032x}-{:016x}-{:02x}", self.trace_id, self.parent_id, u8::from(self.is_sampled))
    }
}

fn lower_hex(field: &str, digits: usize) -> Option<u128> {
    let is_valid = field.len() == digits && field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    u128::from_str_radix(field, 16).ok().filter(|_| is_valid)
}

fn whole_entries(state: &str) -> &str {
    let ends = state.match_indices(',').map(|(comma, _)| comma).chain([state.len()]);
    &state[..ends.take_while(|&end| end <= MAX_STATE_LEN).last().unwrap_or(0)]
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACE: &str = "0123456789abcdef0123456789abcdef";
    const SPAN: &str = "00000000000000a7";

    #[test]
    fn a_header_gives_its_ids_and_its_sampled_bit_alone() {
        for (version, flags, is_sampled) in [("00", "01", true), ("00", "02", false), ("01", "03-more", true)] {
            let context = TraceContext::parse(&format!("{version}-{TRACE}-{SPAN}-{flags}"), "a=1").unwrap();
            let trace_id = 0x0123_4567_89ab_cdef_0123_4567_89ab_cdef;
            assert_eq!(context, TraceContext { trace_id, parent_id: 0xa7, is_sampled, state: "a=1".into() });
        }
    }

    #[test]
    fn a_malformed_header_gives_nothing() {
        for header in [
            String::new(),
            "00-1-1-01".to_owned(),
            format!("00-{TRACE}-{SPAN}"),
            format!("00-{TRACE}-{SPAN}-01-"),
            format!("00-{TRACE}-{SPAN}-+1"),
            format!("ff-{TRACE}-{SPAN}-01"),
            format!("00-{}-{SPAN}-01", TRACE.to_uppercase()),
            format!("00-{:032}-{SPAN}-01", 0),
            format!("00-{TRACE}-{:016}-01", 0),
        ] {
            assert_eq!(TraceContext::parse(&header, ""), None, "{header}");
        }
    }

    #[test]
    fn a_long_state_loses_whole_entries_from_its_end() {
        let fits = format!("a=1,b={}", "x".repeat(506));
        assert_eq!(whole_entries(&fits), fits);
        assert_eq!(whole_entries(&format!("{fits},c=3")), fits);
        assert_eq!(whole_entries(&format!("{fits}x,c=3")), "a=1");
        assert_eq!(whole_entries(&"é".repeat(300)), "");
    }
}
