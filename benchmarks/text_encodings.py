"""Compare the accuracy and cost of encoding detectors on tables: `python -m benchmarks.text_encodings`."""

import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import chardet
import charset_normalizer

from benchmarks.common import get_dataset_path, print_table
from limner.io.sources.text import CANDIDATE_ENCODINGS, select_detection_sample

ROW_COUNTS = (1, 3, 10, 100, 5_000)
REAL_TABLES = {
    "gbk-orders/orders.csv": ("gbk", ["gbk"]),
    "ml-1m/movies.dat": ("cp1252", ["cp1252"]),
    "ml-latest-small/movies.csv": ("utf-8", ["cp1252"]),
    "lastfm-2k/tags.dat": ("latin-1", ["cp1252"]),
    "lastfm-2k/artists.dat": ("utf-8", ["cp1252", "cp1251", "cp932", "cp949"]),
}
"""The encoding of each file, and the encodings to convert it to. Lines that an encoding lacks are left out."""

# The encoding, header, customer names and product titles of synthetic order exports.
SYNTHETIC_EXPORTS = (
    (
        "gbk",
        "订单编号,买家会员名,商品名称,下单时间,实付金额",
        "王伟|李娜|张敏|刘洋|陈静|杨磊|赵丽|黄勇",
        "纯棉短袖T恤|不锈钢保温杯|蓝牙耳机|红茶|儿童绘本|洗衣液|苹果|iPhone手机壳",
    ),
    (
        "cp950",
        "訂單編號,會員帳號,商品名稱,訂購時間,金額",
        "陳怡君|林志豪|黃雅婷|張家瑋|李淑芬|王俊傑|吳佩珊|劉建宏",
        "鳳梨酥禮盒|不鏽鋼保溫瓶|藍牙耳機|烏龍茶|兒童繪本|洗衣精|蘋果|iPhone手機殼",
    ),
    (
        "cp932",
        "注文番号,顧客名,商品名,注文日時,金額",
        "佐藤花子|鈴木一郎|高橋美咲|田中健|伊藤さくら|渡辺翔|山本愛|中村大輔",
        "抹茶クッキー|ステンレス水筒|ワイヤレスイヤホン|緑茶|絵本|洗濯洗剤|りんご|iPhoneケース",
    ),
    (
        "cp949",
        "주문번호,구매자명,상품명,주문일시,결제금액",
        "김민준|이서연|박지훈|최수빈|정도윤|강하은|조현우|윤지아",
        "반팔 티셔츠|스테인리스 텀블러|무선 이어폰|녹차|그림책|세탁 세제|사과|iPhone 케이스",
    ),
    (
        "cp1251",
        "Номер заказа,Покупатель,Товар,Дата,Сумма",
        "Иван Петров|Ольга Смирнова|Анна Иванова|Сергей Попов|Мария Соколова|Павел Орлов",
        "Футболка|Термос стальной|Наушники|Чай чёрный|Книга для детей|Порошок|Яблоки|Чехол iPhone",
    ),
    (
        "cp1252",
        "Número,Cliente,Descrição,Data,Preço",
        "José Araújo|Zoë Müller|François Lefèvre|João Conceição|Søren Ågård|Ann Lee|María Núñez",
        "Crème brûlée|Café moído|Größe M|Men’s shirt|Piñata|Thé vert|Mug|Gift card €20",
    ),
)
ASCII_HEADER = "order_id,customer,product,time,amount"


def build_tables():
    """Yield the group, text and encoding of each table."""
    generator = random.Random(0)
    for name, (file_encoding, encodings) in REAL_TABLES.items():
        header, *lines = get_dataset_path(name).read_text(file_encoding).split("\n")
        for encoding in encodings:
            encodable_lines = [line for line in lines if line.encode(encoding, "replace").decode(encoding) == line]
            for row_count in (100, 1_000, len(encodable_lines)):
                for _ in range(5):
                    rows = generator.sample(encodable_lines, min(row_count, len(encodable_lines)))
                    yield "real tables", "\n".join([header, *rows]), encoding
    for encoding, local_header, names, titles in SYNTHETIC_EXPORTS:
        for row_count in ROW_COUNTS:
            for header in [local_header, ASCII_HEADER] * 5:
                rows = [
                    f"{1000 + index},{generator.choice(names.split('|'))},{generator.choice(titles.split('|'))},"
                    f"2024-03-{generator.randint(10, 28)} 10:00,{generator.uniform(1, 500):.2f}"
                    for index in range(row_count)
                ]
                group = "synthetic, 1 to 3 rows" if row_count <= 3 else "synthetic, 10 to 5,000 rows"
                yield group, "\n".join([header, *rows]), encoding


def detect_with_chardet(sample):
    result = chardet.detect(sample, include_encodings=CANDIDATE_ENCODINGS, no_match_encoding="gb18030")
    return result["encoding"]


def detect_with_charset_normalizer(sample):
    match = charset_normalizer.from_bytes(sample, cp_isolation=list(CANDIDATE_ENCODINGS)).best()
    return match and match.encoding


DETECTORS = {"chardet": detect_with_chardet, "charset_normalizer": detect_with_charset_normalizer}


def measure_import_ms(module):
    program = f"import time; start = time.process_time(); import {module}; print(time.process_time() - start)"
    return 1000 * min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3))


def main():
    tables = [(group, text, text.encode(encoding)) for group, text, encoding in build_tables() if not text.isascii()]
    rows = []
    for module, detect in DETECTORS.items():
        outcomes = defaultdict(list)
        durations = []
        for group, text, content in tables:
            sample = select_detection_sample(content)
            start = time.process_time()
            encoding = detect(sample)
            durations.append(time.process_time() - start)
            outcomes[group].append(content.decode(encoding or "ascii", "replace") == text)
        accuracies = [f"{sum(results)} of {len(results)}" for results in outcomes.values()]
        rows.append(
            (module, *accuracies, f"{measure_import_ms(module):.0f}", f"{1000 * statistics.mean(durations):.1f}")
        )
    print_table(("library", *outcomes, "import, CPU ms", "mean detection, CPU ms"), rows)


if __name__ == "__main__":
    main()
