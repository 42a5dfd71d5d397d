import csv
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petgan.core.errors import PetganError
from petgan.io.manifest import read_manifest
from petgan.io.tables import Row, read_label_names, read_table, write_table
from petgan.workflows.reconstruct_options import ReconstructOptions

CLEAN = [Row("s1", "osem", "all", "value", 1.5), Row("s1", "gan", "all", "value", 2000.25)]


def read(tmp_path, text, decimal=None):
    (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / "table.csv", decimal)


@pytest.mark.parametrize(
    "text",
    [
        "subject,osem,gan\ns1,1.5,2000.25\n",
        "\ufeffSubject ID;osem;gan\r\ns1;1,5;2.000,25\r\n;;\r\n",
        'Results, by subject\n\nSUBJECT\tosem\tgan\t\n s1 \t1.5\t"2,000.25"\t\n',
        "sep=;\nparticipant_id;osem;gan\n# a comment, or two\ns1;1.5E0;2\u00a0000.25\n",
        "subject,sex,osem,gan,remarks\ns1\x00,F,1.5,2000.25,moved 2 mm\n",
        "Value,Method,Subject\n1.5,osem,s1\nValue,Method,Subject\n2000.25,gan,s1",
        "subject\tosem\tgan\r\ns1\t1,5\t2000,25\r\n".encode("utf-16"),
        "Größen\rsubject;osem;gan\rs1;1,5;2000,25\r".encode("cp1252"),
        '"","X.1","X","subject","osem","gan"\n"1",1,4,"s1",1.5,2000.25\n',
        '"subject" "osem" "gan"\n"first" "s1" 1.5 2000.25\n',
        "Case,subject,osem,gan\n1,s1,1.5,2000.25\n",
        "subject osem gan\n1 s1 1.5 2000.25\n",
        ",Unnamed: 0,index,subject,osem,gan\n0,0,7,s1,1.5,2000.25\n",
        "Obs    subject    osem    gan\n\n  1    s1    1.5    2000.25  \n",
        "subject,osem,gan,Difference,CaseNum,filter_$\ns1,1.5,2000.25,1998.75,7,1\nMedian,1,2,1\nQ1,1,2,1\n",
        "# subject,osem,gan\n# checked, twice\ns1,1.5,2000.25\n",
        'subject,osem,gan,note\ns1,1.5,2000.25,"moved,\nthen slept"\n',
        "subject,osem,gan\ns1,1.5,2000.25\n\nMean ± SD,1.5 ± 0,2 ± 0\nMax,1,2\n95% CI,1,2\nTotal (n = 1),1,2\n",
    ],
)
def test_spreadsheet_forms_give_the_clean_result(tmp_path, text):
    assert read(tmp_path, text) == CLEAN


def test_a_column_for_each_metric_with_gaps(tmp_path):
    rows = read(tmp_path, "subject,method,roi,cnr,mean\ns1,gan,caudate,\u22124,n/a\n")
    assert rows[0] == Row("s1", "gan", "caudate", "cnr", -4)
    assert rows[1].metric == "mean" and math.isnan(rows[1].value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n", "no header row has a column 'subject'"),
        ("subject,a\ns1,1\nMean difference,1\n", "line 3 .* a summary or a subject"),
        ("subject,a\ns1,1\nMean,1\np-value,0.1\nSkewness,1\n", "line 5 .* a summary or a subject"),
        ("subject,a,b\n", "no measurements"),
        ("subject,a,A\ns,1,2\n", "two columns"),
        ("subject,a,b\ns,1,2\nSD,1,2\n", "line 3 .* a summary or a subject"),
        ('subject,a,note\ns,1,\nt,2,"moved\nu,3,\n', "line 3 opens a quote"),
        ('subject,a,note\ns,1,"moved\nt,2,by 1"\nu,3,\n', "line 2 opens a quote"),
        ('subject,a,note\ns,1,"moved', "line 2 opens a quote"),
        ("subject,a,b,\ns,1,2,\nt,46,2,50.2\n", "line 3 has a cell under no heading"),
        ("subject,a,b\n1,2,5,3\n2,4,5,6\n", "line 2 has a cell under no heading"),
        ("subject,a,b\ns,1,2\n,1,2\n", "line 3 has no subject"),
        ("subject,a,b\ns,1,5,2,5\n", "under no heading"),
        ("subject,a,b\ns,31%,2\n", "'31%' on line 2"),
        ("subject,a,b\ns,about 3,2\nt,4,2\n", "'about 3' on line 2"),
        ("subject;a;b\ns;1.5;2,5\n", "'2,5' on line 2"),
        ("subject;a;b\ns;1.234;2\n", "decimals or thousands"),
        ('subject,a,b\ns,"1,234",2\n', "decimals or thousands"),
        (b"PK\x03\x04subject", "CSV UTF-8"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, text, cause):
    with pytest.raises(PetganError, match=cause):
        read(tmp_path, text)


def test_the_decimal_mark_can_be_given(tmp_path):
    assert [read(tmp_path, "subject;a\ns;1.234\n", mark)[0].value for mark in ".,"] == [1.234, 1234]


def test_formulas_stay_text_and_negative_numbers_stay_numbers(tmp_path):
    write_table(tmp_path / "t.csv", [Row("=1+1", "@a", "-b", "+c", -2.5)])
    with (tmp_path / "t.csv").open(encoding="utf-8") as file:
        assert list(csv.reader(file))[1] == ["'=1+1", "'@a", "'-b", "'+c", "-2.5"]


names = st.text("=+-@'\",;|#<é1x", min_size=1, max_size=5)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.builds(Row, names, names, names, names, st.floats(allow_nan=False)), min_size=1, max_size=4))
def test_what_is_written_is_read_back(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_table(path, rows)
    assert read_table(path) == rows


def test_label_names(tmp_path):
    (tmp_path / "names.csv").write_text("My regions\nName;Label\nhot;1\ncold;7.0\n", encoding="utf-8")
    assert read_label_names(tmp_path / "names.csv") == {1: "hot", 7: "cold"}
    (tmp_path / "names.csv").write_text("label,name\n1,hot\n1,cold\n", encoding="utf-8")
    with pytest.raises(PetganError, match="line 3"):
        read_label_names(tmp_path / "names.csv")


@pytest.mark.parametrize(
    "text",
    [
        'index\tname\tcolor\n1\t"Left-Putamen"\t#102030\n12\t3rd-Ventricle\t#000000\n',
        "index\tlabel\n1\tLeft-Putamen\n12\t3rd-Ventricle\n",
        "index,label,name\n0,1,Left-Putamen\n1,12,3rd-Ventricle\n",
        "#No. Label Name:  R G B A\n\n1   Left-Putamen\t236 13 176 0\n12  3rd-Ventricle  1 2 3 0 # CSF\n",
        '# ITK-SnAP\n  1  255 0 0  1 1 1  "Left-Putamen"\n 12  0 9 0  0.5 1 1  "3rd-Ventricle"\n',
    ],
)
def test_name_tables_of_other_programs(tmp_path, text):
    (tmp_path / "names.txt").write_text(text, encoding="utf-8")
    assert read_label_names(tmp_path / "names.txt") == {1: "Left-Putamen", 12: "3rd-Ventricle"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Köln", "#12", "é", "Ødegård", "mean_01", "Max Müller", "µ±°", "S"])
def test_subjects_keep_their_names(tmp_path, name, encoding):
    assert read(tmp_path, f"subject;a\n{name};1\n".encode(encoding))[0].subject == name


@pytest.mark.parametrize("mark", [".", ".a", "._", "#NULL!", "#DIV/0!", "#ЗНАЧ!", "<NA>", " "])
def test_missing_values_of_other_programs(tmp_path, mark):
    rows = read(tmp_path, f"subject;a\ns;{mark}\nt;1,5\n")
    assert math.isnan(rows[0].value) and rows[1].value == 1.5


@pytest.mark.parametrize(
    ("encoding", "own", "names"),
    [
        ("cp1250", "UTF-8", "Wałęsa Wiśniewski Dąbrowski"),
        ("cp1251", "cp1251", "Иванов Петров Сидорова Кузнецов"),
        ("cp1251", "cp1252", "Хвостатое Скорлупа Таламус Мозжечок"),
        ("cp932", "UTF-8", "尾状核 被殻 視床 小脳"),
        ("cp949", "UTF-8", "김민수 이서연 박지훈"),
        ("cp1252", "UTF-8", "Muñoz Conceição Niccolò Määttä Þórður"),
        ("cp1250", "cp1250", "Dvořák Győr"),
        ("cp1253", "cp1253", "Παπαδόπουλος Γεωργίου"),
        ("cp1254", "cp1254", "Doğan"),
        ("gbk", "cp936", "尾状核 丘脑"),
        ("utf-8", "cp1251", "Köln Иванов"),
    ],
)
def test_windows_code_pages(tmp_path, monkeypatch, encoding, own, names):
    monkeypatch.setattr("locale.getencoding", lambda: own)
    text = "subject;a\n" + "".join(f"{name};1,5\n" for name in names.split())
    assert [row.subject for row in read(tmp_path, text.encode(encoding))] == names.split()


def test_a_manifests_missing_values_leave_the_option_as_it_is(tmp_path):
    (tmp_path / "m.csv").write_text('"","input","subject","norm","decay","scatter"\n"1","a.hs","NA",NA,#N/A,none\n')
    ((_, options, _),) = read_manifest(tmp_path / "m.csv", ReconstructOptions())
    assert options.given() == {"subject": "NA", "scatter_correction": False}


@pytest.mark.parametrize("last", ["Среднее,2.57,3.03", "平均,2.6,3.0", "Totale,7.7,9.1", "N,3,3", "Écart-type,0.6,0.8"])
def test_a_summary_row_is_known_by_its_values_in_any_language(tmp_path, last):
    table = "subject,osem,gan\np1,2.0,2.3\np2,3.1,3.8\np3,2.6,3.0\n"
    with pytest.raises(PetganError, match="a summary of the rows above"):
        read(tmp_path, table + last)
    assert len(read(tmp_path, table + "phantom,2.57,3.5")) == 8
