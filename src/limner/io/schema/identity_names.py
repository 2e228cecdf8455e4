"""The recognized names of the columns that identify a user, as `normalize_name` spells them.

`identity_headers` also recognizes them with additional words, as in billing_email.
"""

from limner.io.schema.ranked_names import RankedNames, add_id_suffixes

CUSTOMER_NOUNS = "customer cust client member buyer household account shopper 客户 会员 买家 顾客"
_PERSON_NOUNS = f"{CUSTOMER_NOUNS} 用户 person 下单人 下单用户 购买人"

ENTITY_NOUNS = f"{_PERSON_NOUNS} user cookie device 设备"
"""Names that do not state that their column holds ids. It may hold names, types or flags instead."""

NAME_COLUMN_NAMES = "customername buyername membername 会员名称 客户名称 客户姓名 买家昵称 用户昵称"
"""Names of people and nicknames, which several users may have."""

ID_COLUMN_NAMES: dict[str, RankedNames] = {
    "user": (
        f"user uid {add_id_suffixes('user 用户')}",
        f"{add_id_suffixes(CUSTOMER_NOUNS)} 会员卡号 买家会员名 reviewerid personid",
        "distinctid loginid loyaltyid loyaltynumber loyaltycardnumber membershipid membershipnumber subscriberid "
        "customeruser membercardnumber membercardno purchaserid payerid consumerid 下单人id 购买人id",
        _PERSON_NOUNS,
        "username loginname userlogin 用户名 会员名 登录名 账号 帐号 买家账号 买家帐号 下单账号 下单帐号 旺旺 旺旺号 "
        "客户网名",
        NAME_COLUMN_NAMES,
    ),
    "email": ("email emailaddress useremail customeremail mail 邮箱 电子邮箱 电子邮件", "emailid emailaddr 邮箱地址"),
    "phone": (
        "phone phonenumber mobile mobilenumber mobilephone cellphone userphone customerphone 手机 手机号 手机号码",
        "telephone tel 电话 电话号码",
        "phoneno phonenum mobileno telno telephonenumber contactnumber contactno msisdn 联系方式",
    ),
    "union_id": ("unionid 微信unionid",),
    "open_id": ("openid 微信openid wechatopenid",),
    "cookie": ("cookie cookieid anonymousid anonid visitorid userpseudoid browserid 访客id 匿名id",),
    "device": (f"{add_id_suffixes('device 设备')} 设备标识", "imei idfa idfv oaid gaid androidid", "device 设备"),
}
