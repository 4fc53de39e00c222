//! Traces as people save them.

use super::*;

fn read(text: &str) -> Result<Vec<(u64, usize, usize)>> {
    let trace = Trace::new(parse(text)?, 10, 1)?;
    let plain =
        |request: &TraceRequest| ((request.seconds * 1e3).round() as u64, request.prompt_tokens, request.output_tokens);
    Ok(trace.requests.iter().map(plain).collect())
}

#[test]
fn every_spelling_gives_the_same_requests() {
    for text in [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,1374,44\n2023-11-17 00:00:01,9,1\n",
        "My trace, Nov\r\n\r\nid;generated tokens;Context Tokens;Timestamp\r\n2;1;9;17.11.2023 00:00:01,0\r\n;;;\r\n1;44;1.374;16.11.2023 23:59:59,5",
        "timestamp\tContextTokens\tGeneratedTokens\n11/16/2023 11:59:59.5 PM\t1,374\t44.0\n11/17/2023 12:00:01 AM\t9\t1\n",
        "timestamp,input_tokens,output_tokens\n2023-11-16T23:59:59.5Z,\"1,374\",44\n2023-11-17T01:00:01+01:00, 9 ,1\n",
        "timestamp_ms,input_tokens,output_tokens\n0,1374,44\n1500,9,1\n",
        "# From the gateway\n{\"arrival_seconds\": 2, \"prompt_tokens\": 1374, \"output_tokens\": 44}\n// Later\n{\"arrival_seconds\": 3.5, \"prompt_tokens\": 9, \"output_tokens\": 1}",
        "Timestamp,Model,Request tokens,Response tokens\n1,GPT-4,0,0\n5,GPT-4,1374,44\n6,GPT-4,30,0\n6.5,GPT-4,9,1\n",
        "[{\"Timestamp\": 5, \"Request tokens\": 1374, \"Response tokens\": 44}, {\"Timestamp\": 6.5, \"Request tokens\": 9, \"Response tokens\": 1}]",
        "timestamp,input_tokens,output_tokens\n1700179199500,1374,44\n1700179201000,9,1\n",
        "{\"timestamp\": 0, \"input_length\": 1374, \"output_length\": 44}\n\n{\"output_length\": 1.0, \"timestamp\": 1500, \"input_length\": 9}",
    ] {
        assert_eq!(read(text).unwrap(), [(0, 1374, 44), (1_500, 9, 1)], "{text}");
    }
}

#[test]
fn what_cannot_be_read_for_certain_is_refused_with_its_line() {
    let header = "TIMESTAMP,ContextTokens,GeneratedTokens\n";
    for (rows, words) in [
        ("01/02/2024 10:00:00,1,1\n02/02/2024 10:00:00,1,1", "the day or the month first"),
        ("11/16/2023 18:15,1,1", "line 2: \"11/16/2023 18:15\" is not a time with seconds"),
        ("0,1,1\nsoon,1,1", "line 3: \"soon\" is not a time"),
        ("0,1,1\n1,3.5,1", "line 3: \"3.5\" is not a number of tokens"),
        ("0,1,1\n1,-3,1", "line 3"),
        ("0,1,1\r\n\r\n1,-3,1", "line 4"),
        ("0,1", "line 2: \"\" is not a number"),
        ("", "no request"),
        ("45246.9999768519,1,1\n45247,1,1", "serial dates"),
        ("23/11/16 23:59:59,1,1\n23/11/17 00:00:01,1,1", "over 360 days"),
        ("0,1,1\n# A note\n#DIV/0!,1,1", "line 4: \"#DIV/0!\" is not a time"),
        ("0,0,0", "no request with output tokens"),
        ("2023-11-16 18:15+01:00,1,1", "not a time with seconds"),
        ("13/01/2024 10:00:00,1,1\n01/14/2024 10:00:00,1,1", "line 3"),
        ("2023-11-16 10:00:00,1,1\n2023-02-30 10:00:00,1,1", "line 3"),
        ("2023-11-16 10:00:00,1,1\n2023-11-16 25:61:00,1,1", "line 3"),
    ] {
        let message = format!("{:#}", read(&format!("{header}{rows}")).unwrap_err());
        assert!(message.contains(words), "{message}");
    }
    assert!(read("a,b,c\n1,2,3").unwrap_err().to_string().contains("no header with TIMESTAMP"));
}

#[test]
fn prompts_share_the_blocks_that_the_trace_says_they_do_and_nothing_else() {
    let line = |ms, blocks| {
        format!(r#"{{"timestamp": {ms}, "input_length": 1200, "output_length": 8, "hash_ids": {blocks}}}"#)
    };
    let trace =
        Trace::new(parse(&[line(0, "[7, 8]"), line(1, "[7, 9]"), line(2, "[]")].concat()).unwrap(), 3, 8).unwrap();
    let shared = |a: usize, b: usize, seed| {
        let [a, b] = [trace.requests[a].prompt(0, 1 << 30), trace.requests[b].prompt(seed, 1 << 30)];
        a.iter().zip(&b).take_while(|(a, b)| a == b).count()
    };
    assert_eq!([shared(0, 0, 0), shared(0, 1, 0), shared(0, 2, 0), shared(0, 0, 1)], [150, 64, 0, 0]);
}

#[test]
fn dates_are_read_in_each_ordinary_way() {
    for [first, second] in [
        ["2023-01-02 23:59:59.5", "2023-01-03 00:00:01"],
        ["2023/01/02 23:59:59.500000000", "2023/01/03 00:00:01.000000000"],
        ["2023-01-02 23:59:59,500", "2023-01-03 00:00:01,000"],
        ["2023-01-02T23:59:59.5", "2023-01-03T00:00:01"],
        ["2023-01-02 23:59:59.5 UTC", "2023-01-03 00:00:01 UTC"],
        ["2023-01-02 23:59:59.5 +0000", "2023-01-02 18:30:01 -0530"],
        ["2023-01-02 23:59:59.5+00", "2023-01-03 02:00:01+02"],
        ["02.01.2023 23:59:59.5", "03.01.2023 00:00:01"],
        ["12/01/2023 23:59:59.5", "13/01/2023 00:00:01"],
        ["01-12-2023 23:59:59.5", "01-13-2023 00:00:01"],
        ["1/2/2023 9:00:00.5\u{202f}AM", "1/2/2023 9:00:02\u{202f}AM"],
        ["2 January 2023 23:59:59.5", "3 January 2023 00:00:01"],
        ["January 2, 2023 23:59:59.5", "January 3, 2023 00:00:01"],
        ["11/16/23 11:59:59.5 AM", "11/16/23 12:00:01 PM"],
        ["2023-01-02T23:59:59.5+0100", "2023-01-03T00:00:01+0100"],
    ] {
        let moments = [(2, first.to_owned()), (3, second.to_owned())];
        assert_eq!(times::seconds(&moments, None).map_err(|error| error.to_string()), Ok(vec![0.0, 1.5]), "{first}");
    }
}

#[test]
fn a_damaged_date_is_read_or_refused_without_a_panic() {
    for date in ["2023-11-16T18:15:46.68+01:00", "11/16/2023 11:59:59.5 PM", "16 Nov 2023 18:15:46 -0530"] {
        for place in 0..date.len() {
            for damage in ["", "0", "99", "99999999999999999999", ":", ".", "-", "+", " ", "h", "é", "٣", "inf"] {
                let damaged = format!("{}{damage}{}", &date[..place], &date[place + 1..]);
                if let Err(error) = times::seconds(&[(2, date.to_owned()), (3, damaged.clone())], None) {
                    assert!(error.to_string().starts_with("line 3"), "{damaged}: {error}");
                }
            }
        }
    }
}

/// Two prompts of 128 blocks and 2,048 tokens, whose first four blocks are the same.
fn with_small_blocks(more_keys: &str, times: [f64; 2]) -> String {
    let line = |number: usize| {
        let hashes: Vec<usize> = (0..128).map(|block| if block < 4 { block } else { 1000 * number + block }).collect();
        let time = times[number];
        format!(
            r#"{{{more_keys}"timestamp": {time}, "input_length": 2048, "output_length": 2, "hash_ids": {hashes:?}}}"#
        )
    };
    [line(0), line(1)].join("\n")
}

#[test]
fn bailian_counts_seconds_and_blocks_are_as_small_as_their_number_shows() {
    let bailian = with_small_blocks(r#""chat_id": 1, "parent_chat_id": -1, "#, [0.125, 0.625]);
    for text in [bailian, with_small_blocks("", [0.0, 500.0])] {
        for (shrink, shared_tokens) in [(1, 64), (10, 6), (32, 2)] {
            let trace = Trace::new(parse(&text).unwrap(), 2, shrink).unwrap();
            assert_eq!(trace.seconds(), 0.5);
            let [a, b] = [0, 1].map(|number| trace.requests[number].prompt(0, 1 << 30));
            assert_eq!(a.iter().zip(&b).take_while(|(a, b)| a == b).count(), shared_tokens);
        }
    }
}

#[test]
fn json_that_cannot_be_read_for_certain_is_refused_with_its_line() {
    let mooncake = r#"{"timestamp": 0, "input_length": 9, "output_length": 1}"#;
    for (text, words) in [
        (with_small_blocks("", [0.125, 0.625]), "timestamp_seconds or timestamp_ms"),
        (r#"{"arrival_time": 2, "prompt_tokens": 9, "output_tokens": 1}"#.into(), "line 1: the time 2 has no unit"),
        (format!("# A note\n{mooncake}\n\n{{}}"), "line 4: it needs timestamp"),
        (format!("[\n{mooncake},\n7]"), "line 3: it is not an object"),
        (format!("{mooncake}\n{}", with_small_blocks(r#""chat_id": 1, "#, [1.0, 2.0])), "line 2: its keys"),
    ] {
        let message = format!("{:#}", read(&text).unwrap_err());
        assert!(message.contains(words), "{message}");
    }
}
